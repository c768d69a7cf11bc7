//! How a ring's cache lines are written. The best way depends on the processor, and on whether the
//! reader's core shares a cache with the writer's.

use std::time::{Duration, Instant};

use btl::Processor;

/// How a sender gets hold of the cache lines of a ring. Speed depends on it, and so do the eager
/// [`Limits`](btl::Limits).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stores {
    /// On Intel's processors, `Reserving`. On AMD's Zen 3 and Zen 4, `Claiming` or `Streaming`, as
    /// each peer is measured to be near or far. Elsewhere `Plain`.
    #[default]
    Auto,
    /// The sender prefetches lines, and writes them.
    Plain,
    /// An idle sender moves the start of its last message to the shared cache, and then writes to
    /// the lines that it will need next. This suits cores whose large private caches lie on a mesh.
    /// So does copying more messages directly, which goes with it.
    Reserving,
    /// The reader writes to each line that it has finished with, and an idle sender to those that
    /// it will need next. This suits processors that are slow to take a line which two cores share.
    Claiming,
    /// As `Claiming`, but on x86-64, messages from 12 KiB bypass the cache. This suits cores that
    /// share none.
    Streaming,
}

/// Data from this length is worth streaming.
pub(crate) const LONG: usize = 12 << 10;

/// A load that takes longer than this came from a core that shares no cache. A line takes 10 to 50
/// ns from a core that does, and over 110 ns from others.
const FAR: Duration = Duration::from_nanos(80);

/// By how many the far samples must outnumber the near ones, or the reverse, to change `streams`.
/// About one sample in fifteen is wrong.
const VOTES: u8 = 4;

/// The choice of stores for one ring.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StorePolicy {
    pub(crate) reserves: bool,
    pub(crate) claims: bool,
    pub(crate) streams: bool,
    /// Whether `streams` follows the measured distance to the reader.
    pub(crate) adapts: bool,
    /// From 0 for near to [`VOTES`] for far.
    votes: u8,
}

impl StorePolicy {
    pub(crate) fn new(stores: Stores) -> Self {
        let is_auto_on = |processor| stores == Stores::Auto && Processor::current() == processor;
        let adapts = is_auto_on(Processor::Zen3Or4);
        let claims = adapts || matches!(stores, Stores::Claiming | Stores::Streaming);
        let streams = stores == Stores::Streaming && cfg!(target_arch = "x86_64");
        let reserves = stores == Stores::Reserving || is_auto_on(Processor::Intel);
        Self { reserves, claims, streams, adapts, votes: 0 }
    }

    /// Notes how long it took to load a line that the reader had just written.
    pub(crate) fn note(&mut self, latency: Duration) {
        self.votes = match latency > FAR {
            true => (self.votes + 1).min(VOTES),
            false => self.votes.saturating_sub(1),
        };
        self.streams = if self.streams { self.votes > 0 } else { self.votes == VOTES };
    }
}

/// Runs `load`, and returns its result and how long it took, less the time to read the clock.
pub(crate) fn timed<T>(load: impl FnOnce() -> T) -> (T, Duration) {
    let (first, second) = (Instant::now(), Instant::now());
    let loaded = load();
    (loaded, second.elapsed().saturating_sub(second - first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_is_followed_and_stray_samples_are_not() {
        let mut policy = StorePolicy::new(Stores::Claiming);
        for (usual, stray) in [(FAR * 2, FAR / 2), (FAR / 2, FAR * 100), (FAR * 2, FAR / 2)] {
            (0..VOTES).for_each(|_| policy.note(usual));
            for latency in [usual, stray, stray, usual, usual].repeat(4) {
                policy.note(latency);
                assert_eq!(policy.streams, usual > FAR);
            }
        }
    }
}
