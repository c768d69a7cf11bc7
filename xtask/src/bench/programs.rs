//! Building what the contestants run, and the commands that start it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use super::suites::Suite;
use crate::artifacts::Artifacts;
use crate::dist::Dist;
use crate::peers::{Family, Peer};
use crate::shell;

/// What a contestant runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Program {
    /// `tagwire perf`: the workloads on Tagwire's Rust interface.
    Perf,
    /// `workloads.c` on Tagwire's MPI library: the very binary that MPICH runs, if there is one.
    Mpi,
    /// The same in a peer's place, to compare Tagwire with itself in other conditions.
    Baseline,
    /// `workloads.c` on a peer.
    Peer(Family),
    /// A ping-pong between two tokio tasks, which await Tagwire's requests.
    Tasks,
    /// The same on tokio's Unix sockets.
    TasksOnSockets,
}

impl Program {
    pub(super) fn is_peer(self) -> bool {
        matches!(self, Program::Peer(_) | Program::Baseline | Program::TasksOnSockets)
    }
}

/// Everything built for one run.
pub(super) struct Programs {
    /// `tagwire` and the MPI library, with the binary for the library if a contestant needs it.
    dist: Dist,
    on_dist: Option<PathBuf>,
    tasks: Option<PathBuf>,
    /// Each peer in use, with `workloads.c` built against it.
    peers: Vec<(Peer, Result<PathBuf>)>,
}

impl Programs {
    /// Builds what is `needed`. A peer that fails here is left out later, with the reason.
    pub(super) fn build(needed: &[Program], mut peers: Vec<Peer>, out: &Path) -> Result<Programs> {
        let dist = Dist::usual();
        if needed.iter().any(|program| !matches!(program, Program::Peer(_))) {
            dist.build()?;
        }
        let needs_mpi = needed.contains(&Program::Mpi) || needed.contains(&Program::Baseline);
        let lends_binary = |peer: &Peer| needs_mpi && peer.has_standard_abi();
        peers.retain(|peer| needed.contains(&Program::Peer(peer.family)) || lends_binary(peer));
        let peers = peers.into_iter().map(|peer| {
            let binary = compile(peer.compiler(), peer.family.folder(), out);
            (peer, binary)
        });
        let peers: Vec<_> = peers.collect();
        let mut lent = peers.iter().filter(|(peer, _)| lends_binary(peer));
        let on_dist = match lent.find_map(|(_, binary)| binary.as_ref().ok()) {
            None if needs_mpi => Some(compile(dist.compiler(), "tagwire", out)?),
            lent => lent.cloned(),
        };
        let needs_tasks =
            needed.iter().any(|it| matches!(it, Program::Tasks | Program::TasksOnSockets));
        Ok(Programs { dist, on_dist, tasks: needs_tasks.then(build_tasks).transpose()?, peers })
    }

    /// The command that starts the ranks of `program`, but for its last argument: the socket.
    pub(super) fn command(&self, program: Program, suite: &Suite) -> Result<Command> {
        let tagwire = self.dist.tagwire();
        let (mut command, binary) = match program {
            Program::Perf => (self.dist.launcher(), &*tagwire),
            Program::Mpi | Program::Baseline => {
                (self.dist.launcher(), self.on_dist.as_deref().context("it was not built")?)
            }
            Program::Tasks | Program::TasksOnSockets => {
                (self.dist.launcher(), self.tasks.as_deref().context("it was not built")?)
            }
            Program::Peer(family) => {
                self.built_for(family).map(|(peer, binary)| (peer.launcher(), binary))?
            }
        };
        if program == Program::Peer(Family::OpenMpi) && suite.ranks > 2 {
            command.arg("--oversubscribe");
        }
        // The driver binds the ranks, so that everyone gets the same cores.
        command.args(["-n", &suite.ranks.to_string(), "--bind-to", "none"]);
        command.args(suite.rank_wrapper).arg(binary);
        command.args((program == Program::Perf).then_some("perf"));
        command.args(suite.threaded.then_some("--threads"));
        command.args(match program {
            Program::Perf => Some("--serve"),
            Program::TasksOnSockets => Some("--unix"),
            _ => None,
        });
        Ok(command)
    }

    fn built_for(&self, family: Family) -> Result<(&Peer, &Path)> {
        let (peer, binary) = (self.peers.iter().find(|(peer, _)| peer.family == family))
            .with_context(|| format!("no {}; `cargo xtask peers` installs it", family.name()))?;
        Ok((peer, binary.as_ref().map_err(|error| anyhow!("{error:#}"))?))
    }
}

fn build_tasks() -> Result<PathBuf> {
    let built = Artifacts::build(["--release", "--package", "tagwire-tasks"])?;
    Ok(built.program("tagwire-tasks", "tasks")?.to_owned())
}

fn compile(mut compiler: Command, library: &str, out: &Path) -> Result<PathBuf> {
    let binary = out.join(format!("workloads-{library}"));
    let wrapper = PathBuf::from(compiler.get_program());
    compiler.args(["-std=c11", "-O2", "-pthread", "-o"]).arg(&binary);
    compiler.arg(shell::root().join("xtask/src/bench/workloads.c"));
    let failure = || format!("cannot compile C with {}", wrapper.display());
    let output = compiler.output().with_context(failure)?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let reason = errors.lines().find(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    ensure!(output.status.success(), "{}: {reason}", failure());
    Ok(binary)
}
