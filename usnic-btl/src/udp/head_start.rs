//! Doing the first part of a send while there is nothing else to do.
//!
//! The kernel spends half a microsecond on finding a route and making a buffer before it looks at
//! the data. An empty send with `MSG_MORE` has it do that ahead of time, and the next send then
//! finishes that datagram, *whatever address it names*. A connected socket would save less, and
//! would send from a port that the handshake has not shown to pass the firewalls.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::sys;

/// After this many lone datagrams in a row to one address, another is expected. A wrong guess
/// costs a send, which is about four times what a right one saves.
pub(super) const RUN: u32 = 16;

#[derive(Debug)]
pub(super) struct HeadStart {
    allowed: bool,
    /// Where the latest send went if it was a lone datagram, and how many in a row went there.
    to: Option<SocketAddr>,
    run: u32,
    /// A datagram has been sent since the last attempt to begin one.
    due: bool,
    /// The kernel may hold the start of a datagram for `to`.
    begun: bool,
    /// How many have been finished, and how many given up.
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl HeadStart {
    pub(super) fn new(socket: BorrowedFd<'_>, wanted: bool) -> Self {
        let allowed = wanted && sys::uncork(socket).is_ok();
        Self { allowed, to: None, run: 0, due: false, begun: false, hits: 0, misses: 0 }
    }

    /// Begins the next datagram, if there is a good guess at its address.
    #[inline]
    pub(super) fn begin(&mut self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        if self.due
            && let Some(to) = &self.to
        {
            self.due = false;
            rustix::net::sendto(socket, &[], SendFlags::MORE, to)?;
            self.begun = true;
        }
        Ok(())
    }

    /// Runs `send`, which every send on `socket` must go through. `lone` is the address if it
    /// sends just one datagram.
    #[inline]
    pub(super) fn around<T>(
        &mut self,
        socket: BorrowedFd<'_>,
        lone: Option<&SocketAddr>,
        send: impl FnOnce() -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        if lone != self.to.as_ref() {
            self.abandon(socket)?;
            (self.to, self.run) = (lone.copied(), 0);
        }
        let outcome = send();
        if outcome.is_ok() {
            self.hits += u64::from(self.begun);
            self.run = RUN.min(self.run + 1);
            (self.begun, self.due) = (false, self.allowed && self.run == RUN);
        } else {
            // Some failures discard what was begun, and some do not.
            self.abandon(socket)?;
        }
        outcome
    }

    /// The kernel cannot take a datagram back, so it leaves empty and its receiver ignores it.
    fn abandon(&mut self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        self.due = false;
        if self.begun {
            sys::uncork(socket).inspect_err(|_| self.allowed = false)?;
            self.begun = false;
            self.misses += 1;
        }
        Ok(())
    }
}
