//! The descriptor that the owner sleeps on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// An owner that takes this many turns without arming is taken to be spinning.
const SPINNING: u32 = 4096;

/// An epoll set of the owner's wake-up event and, unless the owner spins, the carrier. Being in a
/// set costs the carrier a tenth of a microsecond for each datagram.
#[derive(Debug)]
pub(super) struct PollSet {
    set: OwnedFd,
    /// For how many more turns the carrier stays in the set.
    turns_left: u32,
}

impl PollSet {
    pub(super) fn new(wake_event: BorrowedFd<'_>) -> io::Result<Self> {
        let poll_set = Self { set: epoll::create(CreateFlags::CLOEXEC)?, turns_left: 0 };
        poll_set.add(wake_event)?;
        Ok(poll_set)
    }

    fn add(&self, descriptor: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.set, descriptor, EventData::new_u64(0), EventFlags::IN)?)
    }

    /// Returns whether `carrier` is now in the set. If the kernel has no room, it is not safe to
    /// sleep.
    pub(super) fn include(&mut self, carrier: impl AsFd) -> bool {
        let included = self.turns_left > 0 || self.add(carrier).is_ok();
        self.turns_left = if included { SPINNING } else { 0 };
        included
    }

    #[inline]
    pub(super) fn count_turn(&mut self, carrier: impl AsFd) {
        if self.turns_left > 1 || self.turns_left == 1 && epoll::delete(&self.set, carrier).is_ok()
        {
            self.turns_left -= 1;
        }
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
