//! The connection to the manager, with a deadline on every wait.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::descriptor::peer_pid;

#[derive(Debug)]
pub(super) struct Socket {
    fd: OwnedFd,
    /// Held from a request until its reply has been read.
    request_lock: Mutex<()>,
}

/// Why nothing was sent or received.
#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    TimedOut,
    Broken(Errno),
}

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self { fd, request_lock: Mutex::new(()) }
    }

    pub(super) fn lock_request(&self) -> MutexGuard<'_, ()> {
        self.request_lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn try_lock_request(&self) -> Option<MutexGuard<'_, ()>> {
        self.request_lock.try_lock().ok()
    }

    pub(super) fn send(&self, mut line: &[u8], deadline: Option<Instant>) -> Result<(), Failure> {
        while !line.is_empty() {
            let attempt = || send(&self.fd, line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            line = &line[self.when_ready(PollFlags::OUT, deadline, attempt)?..];
        }
        Ok(())
    }

    /// Returns how many bytes came, which is 0 if the manager has closed the connection.
    pub(super) fn receive(
        &self,
        buffer: &mut [u8],
        deadline: Option<Instant>,
    ) -> Result<usize, Failure> {
        let attempt = || Ok(recv(&self.fd, &mut *buffer, RecvFlags::DONTWAIT)?.0);
        self.when_ready(PollFlags::IN, deadline, attempt)
    }

    /// Repeats a non-blocking `attempt`, and sleeps in between.
    fn when_ready(
        &self,
        ready: PollFlags,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize, Failure> {
        loop {
            match attempt() {
                Err(Errno::AGAIN | Errno::INTR) => {}
                result => return result.map_err(Failure::Broken),
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(Failure::TimedOut);
            }
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            match poll(&mut [PollFd::new(&self.fd, ready)], left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(Failure::Broken(errno)),
            }
        }
    }

    pub(super) fn peer_pid(&self) -> Option<u32> {
        peer_pid(self.fd.as_raw_fd())
    }
}
