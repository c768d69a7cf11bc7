//! When a thread gets the bias, and how long it keeps it. No choice here affects mutual exclusion.

use std::hint::spin_loop;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{MembarrierCommand, membarrier, sched_getcpu};

/// A thread gets the bias when it has taken the lock this many times in a row.
const STREAK: u32 = 4;
/// How long a busy owner keeps the bias once another thread wants it. Threads on different cores
/// thus take turns at runs of calls, and the engine's cache lines move once a run.
const TURN: Duration = Duration::from_micros(20);
/// The time between looks at the owner, each of which costs it a cache miss.
const LOOK: Duration = Duration::from_nanos(400);
/// An owner that is outside for this many looks in a row has other things to do.
const ABSENT_LOOKS: u32 = 4;
/// After taking the bias from such an owner, nobody gets it for this long. That keeps the fences,
/// which interrupt the process's other threads, to a few hundredths of the time.
const PAUSE: Duration = Duration::from_micros(100);

pub(super) struct Policy {
    /// Whether the kernel fences other threads on request. Without that nobody gets the bias.
    has_membarrier: bool,
    streak: u32,
    /// Where the thread that last got the bias was running then.
    owners_cpu: usize,
    paused_until: Option<Instant>,
}

impl Policy {
    pub(super) fn new() -> Self {
        let has_membarrier = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self { has_membarrier, streak: 0, owners_cpu: 0, paused_until: None }
    }

    /// Whether the thread that has just come through the queue, `again` or not, gets the bias.
    pub(super) fn grants_bias(&mut self, again: bool) -> bool {
        self.streak = if again { self.streak.wrapping_add(1) } else { 1 };
        if !self.has_membarrier || !self.streak.is_multiple_of(STREAK) {
            return false;
        }
        self.paused_until.take_if(|until| *until <= Instant::now());
        self.owners_cpu = sched_getcpu();
        self.paused_until.is_none()
    }

    /// Waits until the owner has given up the bias, has left, or has had its turn.
    pub(super) fn wait_for_turn(
        &mut self,
        is_biased: impl Fn() -> bool,
        is_inside: impl Fn() -> bool,
    ) {
        // An owner that shares this core is not running, so waiting would change nothing.
        if self.owners_cpu == sched_getcpu() {
            return;
        }
        let (began, mut absent) = (Instant::now(), 0);
        let mut now = began;
        while is_biased() && now - began < TURN {
            absent = if is_inside() { 0 } else { absent + 1 };
            if absent == ABSENT_LOOKS {
                self.paused_until = Some(now + PAUSE);
                return;
            }
            let next = now + LOOK;
            while now < next {
                spin_loop();
                now = Instant::now();
            }
        }
    }

    /// Waits for the owner to leave. It may need this core for that, or be in a long copy.
    pub(super) fn wait_while(&self, is_inside: impl Fn() -> bool) {
        for look in (0_u64..).take_while(|_| is_inside()) {
            match look {
                ..64 if self.owners_cpu != sched_getcpu() => spin_loop(),
                ..320 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(50)),
            }
        }
    }

    /// Acts as a full fence in this thread, and at some point in every other.
    pub(super) fn heavy_fence(&mut self) {
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A sandbox has come into force since. No store stays in a core's buffer for this long.
            self.has_membarrier = false;
            fence(SeqCst);
            thread::sleep(Duration::from_millis(20));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy() -> Policy {
        Policy { has_membarrier: true, streak: 0, owners_cpu: usize::MAX, paused_until: None }
    }

    #[test]
    fn only_a_run_of_calls_by_one_thread_earns_the_bias() {
        let mut policy = policy();
        assert!((0..100).all(|call| !policy.grants_bias(call % (STREAK - 1) != 0)));
        assert!((0..STREAK).any(|_| policy.grants_bias(true)));
        policy.has_membarrier = false;
        assert!((0..100).all(|_| !policy.grants_bias(true)));
    }

    #[test]
    fn a_busy_owner_keeps_the_bias_for_one_turn_only() {
        let _watchdog = testkit::watchdog();
        let (mut policy, began) = (policy(), Instant::now());
        policy.wait_for_turn(|| true, || true);
        assert!(began.elapsed() >= TURN && policy.paused_until.is_none());
    }
}
