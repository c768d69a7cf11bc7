//! How the owner and the progress thread wake each other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// An eventfd, which is readable from when it is signalled until it is cleared.
#[derive(Debug)]
pub(super) struct WakeEvent(OwnedFd);

impl WakeEvent {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    #[cold]
    pub(super) fn signal(&self) {
        // This fails only if the count is at its maximum, and so already readable.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    #[cold]
    pub(super) fn clear(&self) {
        // This fails only if it is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for WakeEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timerfd, which is readable from the time that it is set to until it is set again.
#[derive(Debug)]
pub(super) struct Timer(OwnedFd);

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?))
    }

    /// `time` is on the [engine's clock](super::engine::now), and may be past or [`Duration::MAX`].
    pub(super) fn set(&self, time: Duration) {
        // To the kernel, zero means never.
        let it_value = Timespec::try_from(time.max(Duration::from_nanos(1))).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // This fails only for a time that is not valid.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &setting);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
