//! Signalling the job's processes.

use std::collections::HashSet;

use rustix::process::{Pid, Signal, kill_process};

use super::descendants;
use super::rank_table::RankTable;

/// Tells processes to exit, each once only.
#[derive(Debug, Default)]
pub(super) struct Terminator {
    told: HashSet<Pid>,
}

impl Terminator {
    /// Reaches every process of the job but the `spared` ranks and their descendants.
    pub(super) fn terminate(&mut self, rank_table: &RankTable, spared: &[usize]) {
        let processes = processes(rank_table, spared).into_iter();
        send(Signal::TERM, processes.filter(|&pid| self.told.insert(pid)));
    }
}

pub(super) fn signal_ranks(rank_table: &RankTable, signal: Signal) {
    send(signal, rank_table.running().map(|(child, _)| child));
}

/// Reaches the ranks' descendants too, since a rank is often a script around the real program.
pub(super) fn signal_everyone(rank_table: &RankTable, signal: Signal) {
    send(signal, processes(rank_table, &[]));
}

fn processes(rank_table: &RankTable, spared: &[usize]) -> Vec<Pid> {
    let mut seen: HashSet<_> = spared.iter().filter_map(|&rank| rank_table.child(rank)).collect();
    // The ranks are known even where `/proc` does not list our children.
    let children = rank_table.running().map(|(child, _)| child).chain(descendants::children());
    descendants::with_descendants(children.filter(|&child| seen.insert(child)).collect())
}

fn send(signal: Signal, processes: impl IntoIterator<Item = Pid>) {
    for pid in processes {
        // It may have exited already.
        let _ = kill_process(pid, signal);
    }
}
