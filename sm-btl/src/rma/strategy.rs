//! Choosing between the two ways in which a get can use both cores.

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

/// One trial in this many goes to the slower method, in case the threads have moved.
const SECOND_CHANCE: u64 = 16;

/// Finds the faster method for a backlog of gets. Which that is depends on the processor, and on
/// whether the two cores share a cache just now.
#[derive(Debug, Default)]
pub(super) struct Chooser {
    /// The time that each method last took for [`TRIAL`] bytes; zero until it has been tried.
    times: [Duration; 2],
    method: Method,
    trials: u64,
    bytes: u64,
    elapsed: Duration,
}

impl Chooser {
    pub(super) fn method(&self) -> Method {
        self.method
    }

    /// Notes that the current method took `time` for `bytes`.
    pub(super) fn record(&mut self, bytes: u64, time: Duration) {
        self.bytes += bytes;
        self.elapsed += time;
        if self.bytes < TRIAL {
            return;
        }
        self.times[self.method as usize] = self.elapsed.mul_f64(TRIAL as f64 / self.bytes as f64);
        (self.bytes, self.elapsed) = (0, Duration::ZERO);
        self.trials += 1;
        let staged_is_faster = self.times[0] <= self.times[1];
        let staged = staged_is_faster != self.trials.is_multiple_of(SECOND_CHANCE);
        self.method = if staged { Method::Staged } else { Method::Direct };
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

    #[test]
    fn the_faster_method_gets_nearly_all_the_work_and_a_change_is_noticed() {
        let mut chooser = Chooser::default();
        for faster in [Method::Direct, Method::Staged, Method::Direct] {
            let mut run = |trials| {
                let hit = |_: &u64| {
                    let is_faster = chooser.method() == faster;
                    chooser.record(TRIAL, Duration::from_millis(if is_faster { 2 } else { 3 }));
                    is_faster
                };
                (0..trials).filter(hit).count() as u64
            };
            run(SECOND_CHANCE + 1);
            assert_eq!(run(4 * SECOND_CHANCE), 4 * (SECOND_CHANCE - 1));
        }
    }
}
