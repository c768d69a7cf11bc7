//! Choosing between the two ways in which a get can use both cores.

use std::mem;
use std::time::{Duration, Instant};

/// How the owner of the data helps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Method {
    /// It copies into its ring while the getter copies out. No system call is needed, and the data
    /// ends up in the cache of the core that wants it.
    #[default]
    Staged,
    /// Each side copies some of the shares by system call, so each byte moves once.
    Direct,
}

/// The bytes over which a method is timed: many times what is in flight when methods change.
const TRIAL: u64 = 16 << 20;

/// The bytes that are not timed after a change, while the buffers move between the caches.
const SETTLING: u64 = 8 << 20;

/// The slower method gets another trial in case the threads have moved, or its last was disturbed.
/// The wait for that doubles with each defeat, up to this many trials.
const LONGEST_REIGN: u64 = 32;

/// Gets are judged apart by length, since one may fit a core's cache, the shared cache, or neither.
pub(super) fn size_class(len: u64) -> usize {
    usize::from(len > 1 << 20) + usize::from(len > 8 << 20)
}

/// Finds the faster method for a backlog of gets. Which that is depends on the processor, and on
/// whether the two cores share a cache just now.
#[derive(Debug, Default)]
pub(super) struct Chooser {
    /// The seconds that each method last took for [`TRIAL`] bytes; zero until it has been tried.
    times: [f32; 2],
    method: Method,
    faster: Method,
    /// The trials in a row that have left `faster` as it was.
    reign: u64,
    unsettled: u64,
    bytes: u64,
    seconds: f32,
}

impl Chooser {
    pub(super) fn method(&self) -> Method {
        self.method
    }

    /// Notes that the current method took `time` for `bytes`.
    pub(super) fn record(&mut self, bytes: u64, time: Duration) {
        if self.unsettled > 0 {
            self.unsettled = self.unsettled.saturating_sub(bytes);
            return;
        }
        self.bytes += bytes;
        self.seconds += time.as_secs_f32();
        if self.bytes < TRIAL {
            return;
        }
        let mut time = self.seconds * (TRIAL as f32 / self.bytes as f32);
        let last = self.times[self.method as usize];
        // An interruption spoils one trial, whereas a real change lasts.
        if self.method == self.faster && last > 0.0 {
            time = time.min(1.25 * last);
        }
        self.times[self.method as usize] = time;
        (self.bytes, self.seconds) = (0, 0.0);
        let (faster, slower) = match self.times[0] <= self.times[1] {
            true => (Method::Staged, Method::Direct),
            false => (Method::Direct, Method::Staged),
        };
        let is_same = mem::replace(&mut self.faster, faster) == faster;
        self.reign = if is_same { self.reign + 1 } else { 0 };
        let is_due = match self.reign {
            0 | 1 => false,
            2..LONGEST_REIGN => self.reign.is_power_of_two(),
            _ => self.reign.is_multiple_of(LONGEST_REIGN),
        };
        let next = if is_due { slower } else { faster };
        if mem::replace(&mut self.method, next) != next {
            self.unsettled = SETTLING;
        }
    }
}

/// How long one side waits for the other's half of a staged copy before it copies directly.
const PATIENCE: Duration = Duration::from_micros(10);

/// What it then copies at a time. A longer absence would exhaust the other's patience in turn, and
/// the two would never fall back into step.
pub(super) const STOPGAP_SHARE: u64 = 128 << 10;

/// Tells a peer that is a little behind from one that is not polling.
#[derive(Debug, Default)]
pub(super) struct Patience(Option<Instant>);

impl Patience {
    /// Starts the wait if need be. Once this is true, it stays so until the peer does its part.
    pub(super) fn is_exhausted(&mut self) -> bool {
        self.0.get_or_insert_with(Instant::now).elapsed() > PATIENCE
    }

    pub(super) fn renew(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `trials`, and counts those that use `faster`.
    fn run(chooser: &mut Chooser, faster: Method, trials: u64) -> u64 {
        let hit = |_: &u64| {
            let is_faster = chooser.method() == faster;
            if chooser.unsettled > 0 {
                chooser.record(SETTLING, Duration::from_secs(1));
            }
            chooser.record(TRIAL, Duration::from_millis(if is_faster { 2 } else { 3 }));
            is_faster
        };
        (0..trials).filter(hit).count() as u64
    }

    #[test]
    fn the_faster_method_gets_nearly_all_the_work_and_a_change_is_noticed() {
        let mut chooser = Chooser::default();
        for faster in [Method::Direct, Method::Staged, Method::Direct] {
            run(&mut chooser, faster, 2 * LONGEST_REIGN + 2);
            assert_eq!(run(&mut chooser, faster, 4 * LONGEST_REIGN), 4 * (LONGEST_REIGN - 1));
        }
    }

    #[test]
    fn one_disturbed_trial_changes_nothing() {
        let mut chooser = Chooser::default();
        run(&mut chooser, Method::Direct, LONGEST_REIGN + 8);
        chooser.record(TRIAL, Duration::from_secs(1));
        assert_eq!(run(&mut chooser, Method::Direct, 4), 4);
    }
}
