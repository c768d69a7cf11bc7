//! Spacing out work that is rarely urgent.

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
}
