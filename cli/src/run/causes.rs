//! Which of several failures came first.
//!
//! One rank's failure makes others fail, and they are often quicker to exit than the rank that has
//! memory to free, a stack to unwind or an error to print. So failures are ordered by when their
//! ranks began to leave, which is before any other rank could have noticed:
//!
//! - A rank that aborts, calls `exit` or drops its worker says so first, and waits for the answer.
//! - A rank that is killed cannot, but the kernel shows that it is dying before it closes its files.
//!
//! The supervisor therefore looks for dying ranks before it answers any that says it is leaving.

use rustix::process::{Signal, WaitStatus};

use super::signals;

/// The status with which a panic ends a Rust program.
const PANIC_STATUS: u8 = 101;

/// How a rank failed.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) status: u8,
    /// What follows "rank 2".
    pub(super) description: String,
    /// Whether the description says something that the rank cannot have printed itself.
    pub(super) adds_information: bool,
    kind: Kind,
}

/// Among ranks that began to leave at the same moment, the earlier kind is the likelier cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Signal,
    /// `SIGABRT`, which is also how an assertion reacts to another rank's failure.
    Assertion,
    Exit,
    Abort,
}

impl Kind {
    /// Goes by the status alone, because that is how a wrapper script passes a signal on.
    fn of(status: u8) -> Self {
        match status {
            _ if status == signals::status(Signal::ABORT.as_raw()) => Self::Assertion,
            129..=192 => Self::Signal,
            _ => Self::Exit,
        }
    }
}

impl Failure {
    /// `None` for an exit with 0.
    pub(super) fn of(status: WaitStatus) -> Option<Self> {
        if let Some(signal) = status.terminating_signal() {
            let description = format!("was killed by {}", signals::describe(signal));
            let status = signals::status(signal);
            return Some(Self {
                status,
                description,
                adds_information: true,
                kind: Kind::of(status),
            });
        }
        let code = status.exit_status().filter(|&code| code != 0)?;
        Some(Self::exit(code as u8, format!("exited with status {code}")))
    }

    pub(super) fn abort(status: u8, message: &str) -> Self {
        let colon = if message.is_empty() { "" } else { ": " };
        let description = format!("aborted the job with status {status}{colon}{message}");
        Self { status, description, adds_information: !message.is_empty(), kind: Kind::Abort }
    }

    pub(super) fn unfinalized() -> Self {
        Self::exit(1, "exited without calling MPI_Finalize or closing its worker".to_owned())
    }

    pub(super) fn panic() -> Self {
        Self::exit(PANIC_STATUS, "panicked".to_owned())
    }

    fn exit(status: u8, description: String) -> Self {
        Self { status, description, adds_information: false, kind: Kind::of(status) }
    }
}

/// When each rank began to leave, and how those that have failed did so.
#[derive(Debug)]
pub(super) struct Causes {
    /// Counts moments. Nothing is known of the order within one.
    now: u64,
    left: Vec<Option<u64>>,
    /// In the order in which they became known.
    failures: Vec<(usize, Failure)>,
}

impl Causes {
    pub(super) fn new(ranks: usize) -> Self {
        Self { now: 0, left: vec![None; ranks], failures: Vec::new() }
    }

    /// Whatever is recorded from here on came after all that has been.
    pub(super) fn next_moment(&mut self) {
        self.now += 1;
    }

    pub(super) fn leave(&mut self, rank: usize) {
        self.left[rank].get_or_insert(self.now);
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        self.left[rank].is_some()
    }

    /// Notes that a wrapper script has started another program as `rank`.
    pub(super) fn rejoin(&mut self, rank: usize) {
        if !self.has_failed(rank) {
            self.left[rank] = None;
        }
    }

    pub(super) fn fail(&mut self, rank: usize, failure: Failure) {
        self.leave(rank);
        self.failures.push((rank, failure));
    }

    pub(super) fn has_failed(&self, rank: usize) -> bool {
        self.failures.iter().any(|(failed, _)| *failed == rank)
    }

    /// The failures so far, with the first cause first.
    pub(super) fn in_order(&self) -> Vec<&(usize, Failure)> {
        let mut failures: Vec<_> = self.failures.iter().collect();
        failures.sort_by_key(|(rank, failure)| (self.left[*rank], failure.kind));
        failures
    }

    /// The ranks that have not failed yet, but might turn out to have failed first.
    pub(super) fn suspects(&self) -> impl Iterator<Item = usize> {
        let first = self.failures.iter().filter_map(|(rank, _)| self.left[*rank]).min();
        let left_earlier =
            move |rank: &usize| self.left[*rank].is_some() && self.left[*rank] <= first;
        (0..self.left.len()).filter(left_earlier).filter(|&rank| !self.has_failed(rank))
    }
}
