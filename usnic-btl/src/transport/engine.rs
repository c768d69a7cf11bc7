//! Joins the protocol to a carrier and the clock. The owner and the progress thread take turns
//! running it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::carrier::{Arrival, Batch, Carrier};
use crate::proto::{Endpoint, Transmit};

/// The outbox's room beyond one full batch, in which short datagrams gather.
const SPARE: usize = 16 * 1024;
/// The most transmissions in the outbox.
const MOST_WAITING: usize = 32;
/// How often one call fills the outbox.
const ROUNDS: usize = 4;
/// How soon a carrier that had no room, or a heap that had none for the outbox, is tried again.
const RETRY: Duration = Duration::from_micros(100);

/// The monotonic clock, for a third of the instructions that `Instant::elapsed` takes.
#[inline]
pub(super) fn now() -> Duration {
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[derive(Debug)]
pub(super) struct Engine<C: Carrier> {
    pub(super) core: Endpoint<C::Address>,
    pub(super) carrier: C,
    /// Datagrams for the carrier, back to back. Empty until first used.
    outbox: Vec<u8>,
    waiting: Vec<Transmit<C::Address>>,
    /// How much of the outbox is filled, and how much of that the carrier has taken.
    filled: usize,
    taken: usize,
    /// The last try to allocate the outbox failed.
    outbox_failed: bool,
}

impl<C: Carrier> Engine<C> {
    pub(super) fn new(core: Endpoint<C::Address>, carrier: C) -> Self {
        let (outbox, waiting) = (Vec::new(), Vec::with_capacity(MOST_WAITING));
        Self { core, carrier, outbox, waiting, filled: 0, taken: 0, outbox_failed: false }
    }

    /// One turn of the protocol's loop. Acknowledgements of what it receives are left for the next
    /// turn, so that they can share a datagram with the owner's reply. Returns the time.
    // After a system call, every return to an older frame is mispredicted.
    #[inline(always)]
    pub(super) fn turn(&mut self) -> Duration {
        self.flush();
        let (now, core) = (now(), &mut self.core);
        self.carrier.receive(|arrival| match arrival {
            Arrival::Datagrams(from, bytes) => core.receive(now, from, bytes),
            Arrival::Bounced(quoted, bounce) => core.bounced(quoted, bounce),
        });
        core.expire(now);
        now
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        self.core.flush();
        self.transmit();
    }

    /// Hands a bounded number of datagrams to the carrier.
    #[inline]
    pub(super) fn transmit(&mut self) {
        if self.core.has_output() || self.filled > 0 {
            self.transmit_at(now());
        }
    }

    pub(super) fn transmit_at(&mut self, now: Duration) {
        for _ in 0..ROUNDS {
            if self.filled == 0 && self.core.has_output() {
                self.fill(now);
            }
            if self.filled == 0 || !self.drain() {
                break;
            }
        }
    }

    /// Transmits until there is nothing left, or no room.
    pub(super) fn transmit_all(&mut self) {
        while self.filled == 0 && self.core.has_output() {
            self.transmit();
            if self.outbox_failed {
                break;
            }
        }
    }

    #[cold]
    fn allocate_outbox(&mut self) -> bool {
        let len = SPARE + self.carrier.medium().max_batch;
        self.outbox = bytemuck::try_zeroed_vec(len).unwrap_or_default();
        self.outbox_failed = self.outbox.is_empty();
        if self.outbox_failed {
            self.core.count_shortage();
        }
        !self.outbox_failed
    }

    fn fill(&mut self, now: Duration) {
        if self.outbox.is_empty() && !self.allocate_outbox() {
            return;
        }
        while self.core.has_output() && self.filled <= SPARE && self.waiting.len() < MOST_WAITING {
            let Some(transmit) = self.core.transmit(now, &mut self.outbox[self.filled..]) else {
                break;
            };
            self.filled += transmit.len;
            self.waiting.push(transmit);
        }
    }

    /// Returns whether the carrier has taken everything.
    fn drain(&mut self) -> bool {
        while self.taken < self.filled {
            let (outbox, taken, mut end) = (&self.outbox, self.taken, 0);
            let batches = self.waiting.iter().filter_map(|Transmit { to, len, stride }| {
                let start = taken.max(end);
                end += len;
                (start < end).then(|| Batch { to, bytes: &outbox[start..end], stride: *stride })
            });
            match self.carrier.send(batches) {
                0 => return false,
                len => self.taken += len,
            }
        }
        self.waiting.clear();
        (self.filled, self.taken) = (0, 0);
        true
    }

    /// When the next turn is due even if the carrier's descriptor stays quiet.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Duration> {
        let blocked = self.filled > 0 || self.outbox_failed;
        if self.carrier.has_pending() || !blocked && self.core.has_output() {
            Some(Duration::ZERO)
        } else if blocked {
            Some(now() + RETRY)
        } else {
            self.core.deadline()
        }
    }
}
