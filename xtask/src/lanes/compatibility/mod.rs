//! What worked with the last release still works: its programs run, and none of its names has gone.

mod c_library;
mod command;
mod programs;
mod rustdoc;
mod tree;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::tree::Tree;
use crate::artifacts::Artifacts;
use crate::shell;

/// The commit of the last release.
const RELEASE: &str = "052aa4fa5841493b61d8d6db13dec03073995b88";

/// How long a program may take before it counts as hung.
const TIME_LIMIT: Duration = Duration::from_secs(120);

type Names = BTreeSet<String>;

pub(super) fn run() -> Result<()> {
    shell::require(&[("git", "git"), ("tar", "tar"), ("nm", "binutils")])?;
    let (released, current) = (Tree::released()?, Tree::current()?);
    let drivers = Drivers::build()?;

    // Every check runs, so that one run shows all that is broken.
    let mut failures = 0;
    let mut report = |outcome: Result<String>| match outcome {
        Ok(summary) => println!("ok: {summary}"),
        Err(error) => {
            println!("FAILED: {error:#}");
            failures += 1;
        }
    };
    let mut compare = |what: &str, list: &dyn Fn(&Tree) -> Result<Names>| {
        let both = list(&released).and_then(|before| Ok((before, list(&current)?)));
        let both = both.with_context(|| format!("cannot list the {what}"));
        report(both.and_then(|(before, now)| none_gone(what, &before, &now)));
    };
    compare("Cargo features", &|tree| Ok(tree.features()));
    compare("documented items", &rustdoc::items);
    compare("C symbols", &c_library::symbols);
    compare("names in mpi.h", &c_library::header_names);
    compare("subcommands, flags and values of flags", &command::flags);
    compare("variables", &|tree| command::variables(tree, &drivers));
    compare("counters", &|tree| command::counters(tree, &drivers));
    compare("JSON fields", &|tree| command::json_fields(tree, &drivers));
    report(programs::check(&released, &current, &drivers));
    ensure!(failures == 0, "{failures} checks against the release, {RELEASE:.7}, failed");
    Ok(())
}

fn none_gone(what: &str, before: &Names, now: &Names) -> Result<String> {
    ensure!(!before.is_empty(), "found no {what} in the release, so nothing was checked");
    let gone: Vec<_> = before.difference(now).map(String::as_str).collect();
    ensure!(gone.is_empty(), "these {what} have gone:\n    {}", gone.join("\n    "));
    Ok(format!("the release's {} {what} are still there", before.len()))
}

/// A folder with the simulated CUDA and RDMA drivers under the real ones' names.
struct Drivers(PathBuf);

impl Drivers {
    fn build() -> Result<Self> {
        const CUDA: &str = "tagwire-cuda-sim";
        const VERBS: &str = "tagwire-verbs-model";
        let built = Artifacts::build(["--quiet", "--package", CUDA, "--package", VERBS])?;
        let folder = empty_folder("drivers")?;
        for (package, name) in
            [(CUDA, "libcuda.so"), (CUDA, "libcuda.so.1"), (VERBS, "librdmacm.so.1")]
        {
            symlink(built.shared_library(package)?, folder.join(name))?;
        }
        Ok(Self(folder))
    }

    /// `program`, set to find every kind of transport on this host and to use no real network.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env("LD_LIBRARY_PATH", &self.0).env("TAGWIRE_IF_INCLUDE", "127.0.0.0/8");
        // The simulated device pins nothing, so the memlock limit need not hold it back.
        command.env("TAGWIRE_VERBS_PIN_LIMIT", "1 GiB");
        command
    }
}

/// Runs `command` within the time limit, requires it to succeed, and returns its standard output
/// and standard error.
fn output_of(command: &Command) -> Result<(String, String)> {
    let output = shell::limited(command, TIME_LIMIT).output()?;
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    ensure!(output.status.success(), "{command:?} failed, {}:\n{out}{err}", output.status);
    Ok((out, err))
}

/// The folder, within Cargo's output folder, for all that only this lane builds. Each release has
/// its own, since Cargo goes by the dates of files and could take one release's build for
/// another's.
fn lane_folder() -> String {
    format!("compatibility/{RELEASE:.7}")
}

fn empty_folder(name: &str) -> Result<PathBuf> {
    let folder = shell::target_dir().join(lane_folder()).join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_may_be_added_but_not_removed_and_there_must_be_some() {
        let names = |text: &str| text.split_whitespace().map(String::from).collect();
        let check = |before, now| none_gone("flags", &names(before), &names(now));
        assert!(check("a b", "a b c").is_ok());
        assert_eq!(check("a b", "a c").unwrap_err().to_string(), "these flags have gone:\n    b");
        assert!(check("", "a").is_err());
    }
}
