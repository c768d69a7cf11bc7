//! Spacing out work that is rarely urgent.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

/// Lets a polling loop do something at most once in a tick of the kernel's coarse clock, which is
/// 1 to 10 ms. Reading that clock takes a few nanoseconds and no system call.
#[derive(Debug, Clone, Default)]
pub struct Pacer(Timespec);

impl Pacer {
    /// Whether the clock has ticked since the last call. The first call says that it has.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.0, now) != now
    }

    /// Makes the next call of [`is_due`](Self::is_due) say yes, whether or not the clock has ticked.
    #[inline]
    pub fn make_due(&mut self) {
        *self = Self::default();
    }

    /// The coarse clock's time, from an arbitrary start, for work that is due every few ticks.
    #[inline]
    pub fn now() -> Duration {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_due_once_in_a_tick_unless_it_is_made_due() {
        let mut pacer = Pacer::default();
        // The clock may tick during a round, but not during all of them.
        let is_paced = (0..1000).any(|_| {
            pacer.make_due();
            assert!(pacer.is_due());
            !pacer.is_due()
        });
        assert!(is_paced);
        let start = Pacer::now();
        while Pacer::now() == start {}
        assert!(pacer.is_due());
    }
}
