//! What a writer with nothing to send does, so that its next records find their cache lines ready.

use std::mem;

use super::super::cpu::demote;
use super::{LINE, Writer};

/// The most that an idle writer claims. While it does, it cannot see a message come.
const MOST_CLAIMED: u64 = 16 << 10;

/// A writer that reserves takes this much in each idle poll, up to a quarter of its ring.
const RESERVED_AT_ONCE: u64 = 1 << 10;

/// It first demotes this much of what it wrote, if that was one piece at most. The reader would
/// overtake it on any more.
const DEMOTED: u64 = 8 << 10;
const ONE_PIECE: u64 = 17 << 10;

/// After more records than this the reader is still at work, and would prefetch the lines back.
const MOST_RECORDS: u64 = 8;

impl Writer {
    /// With nothing else to do: claims lines for as much again as was written since the last call,
    /// in at most `records`. If the answer is true, [`reserve`](Self::reserve) has more to claim.
    pub(crate) fn on_idle(&mut self, records: u64) -> bool {
        let start = mem::replace(&mut self.idle_position, self.position);
        let written = self.position - start;
        // The first line is the one that the reader polls, and the second comes with it.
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

    /// Claims the next few lines that `on_idle` wanted, and says whether any remain.
    pub(crate) fn reserve(&mut self) -> bool {
        let from = self.wanted.start.max(self.unread());
        let to = self.wanted.end.min(from + RESERVED_AT_ONCE);
        self.wanted.start = from.max(self.claim(from..to));
        self.wanted.start == to && !self.wanted.is_empty()
    }
}
