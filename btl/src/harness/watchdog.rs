//! A time limit for a test.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How long a test may take before it counts as hung.
pub(crate) fn limit() -> Duration {
    let patience = std::env::var("TEST_PATIENCE").ok().and_then(|factor| factor.parse().ok());
    Duration::from_secs(120) * patience.unwrap_or(1)
}

/// Aborts the process if it is not dropped in time.
#[derive(Debug)]
#[must_use = "the watchdog only runs while it is held"]
pub struct Watchdog {
    _leash: mpsc::Sender<()>,
}

/// Gives the calling test two minutes, then names it and aborts the process.
pub fn watchdog() -> Watchdog {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let limit = limit();
    let (leash, dropped) = mpsc::channel();
    thread::spawn(move || {
        if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, which the test runner would capture and never show.
            let _ = writeln!(std::io::stderr(), "{test} is still running after {limit:?}");
            std::process::abort();
        }
    });
    Watchdog { _leash: leash }
}
