//! The ranks whose failure has been reported to the program.

use std::sync::Mutex;

use pml::Rank;

use crate::threads::lock;

/// In the order of their first reports.
static DEAD: Mutex<Vec<Rank>> = Mutex::new(Vec::new());

pub(crate) fn record(rank: Rank) {
    let mut dead = lock(&DEAD);
    if !dead.contains(&rank) {
        dead.push(rank);
    }
}

pub(crate) fn count() -> usize {
    lock(&DEAD).len()
}

/// The death that was reported after `earlier` others.
pub(crate) fn after(earlier: usize) -> Option<Rank> {
    lock(&DEAD).get(earlier).copied()
}
