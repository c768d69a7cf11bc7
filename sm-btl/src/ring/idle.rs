//! What a writer with nothing to send does, so that its next records find their cache lines ready.

use std::mem;

use super::super::cpu::demote;
use super::{LINE, Writer};

/// The most bytes whose lines an idle writer claims in one go. It cannot receive meanwhile.
const MOST_CLAIMED: u64 = 16 << 10;

/// With `Stores::Reserving`, each idle poll claims this many bytes, up to a quarter of the ring in
/// all.
const RESERVED_AT_ONCE: u64 = 1 << 10;

/// With `Stores::Reserving`, a writer that has sent no more than `ONE_PIECE` first moves this much
/// of it to the shared cache. On any more, the reader would overtake it.
const DEMOTED: u64 = 8 << 10;
const ONE_PIECE: u64 = 17 << 10;

/// After a run of more records than this, nothing is claimed: the reader is still at work, and its
/// prefetching would take the lines back.
const MOST_RECORDS: u64 = 8;

impl Writer {
    /// Called when the writer falls idle, having written `records` records since the last call.
    /// Claims cache lines for the same number of bytes again. Returns true if that is left to calls
    /// of [`reserve`](Self::reserve).
    pub(crate) fn on_idle(&mut self, records: u64) -> bool {
        let start = mem::replace(&mut self.idle_position, self.position);
        let written = self.position - start;
        // A short message needs nothing: the reader polls its first line, and the second is fetched
        // along with that.
        if written <= 2 * LINE as u64 || records > MOST_RECORDS || self.update_streaming() {
            return false;
        }
        if !self.policy.reserves {
            self.claim(self.unread()..self.unread() + written.min(MOST_CLAIMED));
            return false;
        }
        if written <= ONE_PIECE {
            let lines = (start..start + written.min(DEMOTED)).step_by(LINE);
            lines.for_each(|line| demote(self.segment.header(line)));
        }
        self.wanted.end = self.unread() + written.min(self.segment.capacity() as u64 / 4);
        true
    }

    /// Claims the next few of the lines that `on_idle` chose, and returns whether any remain.
    pub(crate) fn reserve(&mut self) -> bool {
        let from = self.wanted.start.max(self.unread());
        let to = self.wanted.end.min(from + RESERVED_AT_ONCE);
        self.wanted.start = from.max(self.claim(from..to));
        self.wanted.start == to && !self.wanted.is_empty()
    }
}
