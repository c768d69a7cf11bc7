//! How long one side of a staged get waits for the other.

use std::time::{Duration, Instant};

/// How long one side waits for the other's half of a staged copy before it copies directly.
const STALL_TIMEOUT: Duration = Duration::from_micros(10);

/// How much a side copies directly at a time after that. If it were busy for longer, the other
/// side's timer would expire in turn, and the two would never return to staging.
pub(super) const FALLBACK_SHARE: u64 = 128 << 10;

/// Distinguishes a peer that is a little behind from one that is not polling.
#[derive(Debug, Default)]
pub(super) struct StallTimer(Option<Instant>);

impl StallTimer {
    /// Starts the timer if it is not running. Once this is true, it stays so until `reset`.
    pub(super) fn has_expired(&mut self) -> bool {
        self.0.get_or_insert_with(Instant::now).elapsed() > STALL_TIMEOUT
    }

    pub(super) fn reset(&mut self) {
        self.0 = None;
    }
}
