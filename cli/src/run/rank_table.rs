//! The processes that stand for each rank.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::process::Pid;

use super::liveness::{self, Liveness};

#[derive(Debug)]
struct Rank {
    /// The process that we started, until it is reaped.
    child: Option<Pid>,
    /// The program that has joined the job and not finalized: the child, or one that it wraps.
    member: Option<Member>,
}

#[derive(Debug)]
struct Member {
    pid: Option<Pid>,
    panicking: bool,
    dead_since: Option<Instant>,
}

#[derive(Debug, Default)]
pub(super) struct RankTable {
    ranks: Vec<Rank>,
    running: HashMap<Pid, usize>,
}

impl RankTable {
    /// Takes on the next rank.
    pub(super) fn add(&mut self, child: Pid) {
        self.running.insert(child, self.ranks.len());
        self.ranks.push(Rank { child: Some(child), member: None });
    }

    /// The rank that `child` was, if it was one.
    pub(super) fn reaped(&mut self, child: Pid) -> Option<usize> {
        self.running.remove(&child).inspect(|&rank| self.ranks[rank].child = None)
    }

    pub(super) fn child(&self, rank: usize) -> Option<Pid> {
        self.ranks[rank].child
    }

    /// The ranks whose processes have not been reaped.
    pub(super) fn running(&self) -> impl Iterator<Item = (Pid, usize)> {
        self.running.iter().map(|(&child, &rank)| (child, rank))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn join(&mut self, rank: usize, pid: Option<Pid>) {
        self.ranks[rank].member = Some(Member { pid, panicking: false, dead_since: None });
    }

    pub(super) fn finalize(&mut self, rank: usize) {
        self.ranks[rank].member = None;
    }

    pub(super) fn is_joined(&self, rank: usize) -> bool {
        self.ranks[rank].member.is_some()
    }

    pub(super) fn set_panicking(&mut self, rank: usize) {
        self.ranks[rank].member.iter_mut().for_each(|member| member.panicking = true);
    }

    pub(super) fn is_panicking(&self, rank: usize) -> bool {
        self.ranks[rank].member.as_ref().is_some_and(|member| member.panicking)
    }

    /// Those of the rank's child, or else of the program that it wraps if that is not alive.
    pub(super) fn liveness(&self, rank: usize) -> Liveness {
        let processes = self.child(rank).into_iter().chain(self.wrapped(rank));
        processes.map(liveness::of).find(|&it| it != Liveness::Alive).unwrap_or(Liveness::Alive)
    }

    /// Whether any joined program is not our child, so that no signal would tell of its end.
    pub(super) fn has_wrapped(&self) -> bool {
        self.running().any(|(_, rank)| self.wrapped(rank).is_some())
    }

    /// The ranks whose wrappers have outlived their unfinalized programs by `grace`, while other
    /// ranks may be waiting for those.
    pub(super) fn exited_unfinalized(&mut self, grace: Duration) -> Vec<usize> {
        let (mut overdue, mut awaited) = (Vec::new(), false);
        for &rank in self.running.values() {
            let dead = self.wrapped(rank).is_some_and(|pid| liveness::of(pid) == Liveness::Dead);
            let Some(member) = &mut self.ranks[rank].member else { continue };
            awaited |= !dead;
            if dead && member.dead_since.get_or_insert_with(Instant::now).elapsed() >= grace {
                overdue.push(rank);
            }
        }
        if awaited { overdue } else { Vec::new() }
    }

    fn wrapped(&self, rank: usize) -> Option<Pid> {
        let Rank { child, member } = &self.ranks[rank];
        member.as_ref()?.pid.filter(|&pid| Some(pid) != *child)
    }
}
