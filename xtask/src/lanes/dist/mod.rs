//! The folder that `cargo xtask dist` makes, as Makefiles, CMake and their users meet it.

mod cmake;
mod header;
mod wrappers;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::dist::Dist;
use crate::peers::Peer;
use crate::shell;

/// Far longer than anything here takes.
const TIME_LIMIT: Duration = Duration::from_secs(300);

pub(super) fn run() -> Result<()> {
    shell::require(&[("cc", "gcc"), ("c++", "g++"), ("make", "make"), ("cmake", "cmake")])?;
    let peers = Peer::find(&[])?;
    ensure!(peers.len() == 2, "this needs Open MPI and MPICH; run `cargo xtask peers`");
    let scratch = tempfile::tempdir()?;
    let scratch = &scratch.path().canonicalize()?;
    // Every path that the wrappers print then needs quotes.
    let dist = Dist(scratch.join("the dist"));
    dist.build()?;
    let lane = Lane { dist, peers, scratch };

    wrappers::check(&lane)?;
    header::check(&lane)?;
    cmake::check(&lane)
}

struct Lane<'a> {
    dist: Dist,
    peers: Vec<Peer>,
    scratch: &'a Path,
}

/// How a command ended.
#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    /// Standard output, and then standard error.
    text: String,
}

impl Lane<'_> {
    /// One of the folder's own programs.
    fn program(&self, name: &str) -> Command {
        Command::new(self.dist.0.join("bin").join(name))
    }

    /// Runs `command` in the scratch folder, where only its own search path leads to a library.
    fn outcome(&self, command: &mut Command) -> Result<Outcome> {
        command.current_dir(self.scratch).env_remove("LD_LIBRARY_PATH").env("TAGWIRE_BTL", "sm");
        for family in ["MPI", "OMPI", "MPICH"] {
            command.env_remove(format!("{family}_CC")).env_remove(format!("{family}_CXX"));
        }
        let output = shell::limited(command, TIME_LIMIT).output();
        let output = output.with_context(|| format!("cannot start {command:?}"))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Ok(Outcome { status: output.status.code(), text })
    }

    /// The text of a command that must succeed.
    fn read(&self, command: &mut Command) -> Result<String> {
        let Outcome { status, text } = self.outcome(command)?;
        ensure!(status == Some(0), "{command:?} ended with {status:?}:\n{text}");
        Ok(text)
    }
}

/// A program that prints its library's name and the number of its ranks.
fn ring() -> PathBuf {
    shell::root().join("mpi-abi/tests/c/ring.c")
}

fn sources() -> PathBuf {
    shell::root().join("xtask/src/lanes/dist")
}
