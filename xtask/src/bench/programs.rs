//! Building what the contestants run, and the commands that start it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use super::suites::Contestant;
use crate::dist::Dist;
use crate::peers::{Family, Peer};
use crate::shell;

/// Two ranks that the driver, not the launcher, binds, so that everyone gets the same cores.
const TWO_RANKS: [&str; 4] = ["-n", "2", "--bind-to", "none"];

/// What a contestant runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Program {
    /// `tagwire perf`: the workloads on Tagwire's Rust interface.
    Perf,
    /// The same in a peer's place, to compare Tagwire with itself in other conditions.
    Baseline,
    /// `workloads.c` on Tagwire's MPI library: the very binary that MPICH runs, if there is one.
    Mpi,
    /// `workloads.c` on a peer.
    Peer(Family),
}

impl Program {
    pub(super) fn is_peer(self) -> bool {
        matches!(self, Program::Peer(_) | Program::Baseline)
    }
}

/// Everything built for one run.
pub(super) struct Programs {
    /// `tagwire` and the MPI library, with the binary for the library if a contestant needs it.
    dist: Dist,
    on_dist: Option<PathBuf>,
    /// Each peer in use, with `workloads.c` built against it.
    peers: Vec<(Peer, Result<PathBuf>)>,
}

impl Programs {
    /// Builds what `contestants` need. A peer that fails here is left out later, with the reason.
    pub(super) fn build<'a>(
        contestants: impl Iterator<Item = &'a Contestant>,
        mut peers: Vec<Peer>,
        out: &Path,
    ) -> Result<Programs> {
        let needed: Vec<_> = contestants.map(|contestant| contestant.program).collect();
        let dist = Dist::usual();
        if needed.iter().any(|program| !matches!(program, Program::Peer(_))) {
            dist.build()?;
        }
        let needs_mpi = needed.contains(&Program::Mpi);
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
        Ok(Programs { dist, on_dist, peers })
    }

    /// The command that starts two ranks of `program`, but for its last argument: the socket.
    pub(super) fn command(&self, program: Program, rank_wrapper: &[&str]) -> Result<Command> {
        match program {
            Program::Perf | Program::Baseline => {
                let mut command = self.dist.launcher();
                command.args(TWO_RANKS).args(rank_wrapper).arg(self.dist.tagwire());
                command.args(["perf", "--serve"]);
                Ok(command)
            }
            Program::Mpi => {
                let mut command = self.dist.launcher();
                command.args(TWO_RANKS).args(rank_wrapper);
                command.arg(self.on_dist.as_ref().context("it was not built")?);
                Ok(command)
            }
            Program::Peer(family) => {
                let (peer, binary) = self.built_for(family)?;
                let mut command = peer.launcher();
                command.args(TWO_RANKS).args(rank_wrapper).arg(binary);
                Ok(command)
            }
        }
    }

    fn built_for(&self, family: Family) -> Result<(&Peer, &Path)> {
        let (peer, binary) = (self.peers.iter().find(|(peer, _)| peer.family == family))
            .with_context(|| format!("no {}; `cargo xtask peers` installs it", family.name()))?;
        Ok((peer, binary.as_ref().map_err(|error| anyhow!("{error:#}"))?))
    }
}

fn compile(mut compiler: Command, library: &str, out: &Path) -> Result<PathBuf> {
    let binary = out.join(format!("workloads-{library}"));
    let wrapper = PathBuf::from(compiler.get_program());
    compiler.args(["-std=c11", "-O2", "-o"]).arg(&binary);
    compiler.arg(shell::root().join("xtask/src/bench/workloads.c"));
    let failure = || format!("cannot compile C with {}", wrapper.display());
    let output = compiler.output().with_context(failure)?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let reason = errors.lines().find(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    ensure!(output.status.success(), "{}: {reason}", failure());
    Ok(binary)
}
