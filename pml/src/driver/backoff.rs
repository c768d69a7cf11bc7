//! Waiting: spin, then yield, then sleep.
//!
//! Spinning is quickest on a core of one's own and ruinous on a shared one. How long a yield takes
//! tells the two apart, so no setting has to.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// Polls before the first thought of yielding.
const FIRST_POLLS: u32 = 3;
/// Polls between readings of the clock, which would delay a message that arrived meanwhile.
const POLLS: u32 = 256;
/// How long to spin before trying a yield: several round trips on any fast link.
const SPIN: Duration = Duration::from_micros(20);
/// A yield that takes longer than this has run another thread.
const SWITCH: Duration = Duration::from_micros(2);
/// A yield that takes longer than this has met a thread that does not yield in turn.
const SLICE: Duration = Duration::from_micros(700);
/// How long to believe that before risking another yield.
const MEMORY: Duration = Duration::from_millis(50);

/// What this thread's last yield found on its core.
#[derive(Debug, Clone, Copy)]
enum Core {
    Free,
    /// Another thread, perhaps the awaited rank: yield at once.
    Shared,
    /// A thread that keeps its whole time slice. A sleeper that is woken goes ahead of it, and one
    /// that yields does not.
    Hogged(Instant),
}

thread_local!(static CORE: Cell<Core> = const { Cell::new(Core::Free) });

/// One stretch of waiting in which nothing has happened.
#[derive(Debug)]
pub(crate) struct Backoff {
    polls_left: u32,
    has_spun: bool,
    since: Option<Instant>,
}

impl Default for Backoff {
    #[inline]
    fn default() -> Self {
        Self { polls_left: FIRST_POLLS, has_spun: false, since: None }
    }
}

impl Backoff {
    /// Lets a moment pass after a fruitless poll, and says whether it is time to sleep.
    #[inline]
    pub(crate) fn is_spent(&mut self, patience: &Duration) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0 && self.reconsider(*patience)
    }

    #[inline(never)]
    fn reconsider(&mut self, patience: Duration) -> bool {
        let first_time = !std::mem::replace(&mut self.has_spun, true);
        if first_time && matches!(CORE.get(), Core::Free) && !patience.is_zero() {
            self.polls_left = POLLS;
            return false;
        }
        let now = Instant::now();
        let idle = now - *self.since.get_or_insert(now);
        self.polls_left = 1;
        match CORE.get() {
            _ if idle >= patience => return true,
            Core::Free | Core::Hogged(_) if idle < SPIN => self.polls_left = POLLS,
            Core::Hogged(when) if now - when < MEMORY => return true,
            _ => {
                thread::yield_now();
                let after = Instant::now();
                CORE.set(match after - now {
                    took if took > SLICE => Core::Hogged(after),
                    took if took > SWITCH => Core::Shared,
                    _ => Core::Free,
                });
            }
        }
        false
    }
}
