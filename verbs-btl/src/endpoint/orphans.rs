//! Requests that were given up before their answer.
//!
//! On iWARP, destroying one blocks until the answer comes or the driver times out. So it is
//! kept until its next event.

use std::collections::TryReserveError;

use crate::connection::Connection;
use crate::ib::Qp;
use crate::resources::Resources;

/// Marks the label of an orphan. The rest of it is unique.
pub(super) const ORPHAN: u64 = 1 << 63;

pub(super) enum Orphan {
    Attempt(Box<Connection>),
    Probe(Qp),
}

#[derive(Default)]
pub(super) struct Orphans {
    waiting: Vec<(u64, Orphan)>,
    adopted: u64,
}

impl Orphans {
    /// Makes room to adopt an attempt and a probe from each of so many handshakes.
    pub(super) fn reserve(&mut self, handshakes: usize) -> Result<(), TryReserveError> {
        self.waiting.try_reserve(2 * handshakes)
    }

    pub(super) fn adopt(&mut self, orphan: Orphan) {
        self.adopted += 1;
        let label = ORPHAN | self.adopted;
        match &orphan {
            Orphan::Attempt(connection) => connection.id().relabel(label),
            Orphan::Probe(qp) => qp.id().relabel(label),
        }
        self.waiting.push((label, orphan));
    }

    /// Destroys those whose labels are `chosen`.
    pub(super) fn destroy(&mut self, shared: &mut Resources, chosen: impl Fn(u64) -> bool) {
        for (_, orphan) in self.waiting.extract_if(.., |(label, _)| chosen(*label)) {
            if let Orphan::Attempt(connection) = orphan {
                connection.destroy(shared);
            }
        }
    }

    /// How many of them count as connections.
    pub(super) fn attempts(&self) -> usize {
        self.waiting.iter().filter(|(_, orphan)| matches!(orphan, Orphan::Attempt(_))).count()
    }
}
