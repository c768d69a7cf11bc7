//! The words of a segment that say whether the connection has been refused or ended.

use std::os::fd::BorrowedFd;

use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::process::{Resource, getrlimit};

use crate::sync::AtomicU64;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// Why a hello gets no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The listener does not want the initiator, cannot serve it, or is being dropped.
    Rejected = 1,
    /// The listener has closed normally.
    Closed,
}

/// Why the maker of a segment has ended the connection.
#[derive(Debug, Clone, Copy)]
pub(crate) enum HangUp {
    /// It closed or disconnected. Its ring's final position tells which.
    Ended = 1,
    /// A new endpoint has connected with the peer's number.
    Superseded,
}

/// A segment's status. It is at offset 0, which `refuse_unmapped` relies on.
#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct Status {
    /// A [`Refusal`], or zero. This word alone is written by the side that receives the segment.
    refusal: AtomicU64,
    /// Not zero once the segment's maker has its peer's doorbell, and so signals that from then on.
    has_doorbell: AtomicU64,
    /// A [`HangUp`], once the maker will send nothing more nor write to its peer's memory.
    hung_up: AtomicU64,
}

impl Status {
    pub(crate) fn refuse(&self, refusal: Refusal) {
        self.refusal.store(refusal as u64, Release);
    }

    /// As `refuse`, for a segment that is not mapped. Anything but sealed memory is left alone.
    pub(crate) fn refuse_unmapped(segment: BorrowedFd<'_>, refusal: Refusal) {
        let is_sealed = fcntl_get_seals(segment).is_ok_and(|seals| seals.contains(SealFlags::GROW));
        // Under a limit of zero, any write would raise SIGXFSZ.
        if is_sealed && getrlimit(Resource::Fsize).current != Some(0) {
            let _ = rustix::io::pwrite(segment, &(refusal as u64).to_ne_bytes(), 0);
        }
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        match self.refusal.load(Acquire) {
            0 => None,
            word if word == Refusal::Closed as u64 => Some(Refusal::Closed),
            _ => Some(Refusal::Rejected),
        }
    }

    pub(crate) fn note_doorbell(&self) {
        self.has_doorbell.store(1, Release);
    }

    pub(crate) fn has_doorbell(&self) -> bool {
        self.has_doorbell.load(Acquire) != 0
    }

    /// Records the hang-up, and returns whether this is the first call. A reader that sees the
    /// hang-up also sees every record before it.
    pub(crate) fn hang_up(&self, why: HangUp) -> bool {
        self.hung_up.compare_exchange(0, why as u64, Release, Relaxed).is_ok()
    }

    pub(crate) fn is_superseded(&self) -> bool {
        self.hung_up.load(Acquire) == HangUp::Superseded as u64
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.hung_up.load(Acquire) != 0
    }
}
