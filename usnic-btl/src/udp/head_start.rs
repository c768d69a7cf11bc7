//! Doing the first part of a send while there is nothing else to do.
//!
//! The kernel spends half a microsecond on finding a route and making a buffer before it looks at
//! the data. An empty send with `MSG_MORE` has it do that ahead of time, and the next send then
//! finishes that datagram, *whatever address it names*. A connected socket would save no more, and
//! would send from a port that the handshake has not shown to pass the firewalls.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::sys;

/// After this many lone datagrams in a row to one address, another is expected. A wrong guess
/// costs a send, which is about four times what a right one saves.
pub(super) const RUN: u32 = 16;

/// Every send on the socket is either [`send`](Self::send), or follows [`reset`](Self::reset).
#[derive(Debug)]
pub(super) struct HeadStart {
    allowed: bool,
    /// Where the latest lone datagram went, and how many sends in a row were lone datagrams to that
    /// address.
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

    /// Sends one datagram.
    #[inline]
    pub(super) fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        to: &SocketAddr,
        datagram: &[u8],
    ) -> Result<(), Errno> {
        if self.to.as_ref() != Some(to) {
            self.reset(socket)?;
            self.to = Some(*to);
        }
        let outcome = match self.begun {
            true => rustix::net::send(socket, datagram, SendFlags::empty()),
            false => rustix::net::sendto(socket, datagram, SendFlags::empty(), to),
        };
        if let Err(errno) = outcome {
            // A sandbox that imitates the kernel may take no notice of `MSG_MORE`.
            self.allowed &= errno != Errno::DESTADDRREQ;
            // Some failures discard what was begun, and some do not.
            return self.reset(socket).and(Err(errno));
        }
        self.hits += u64::from(self.begun);
        self.run = RUN.min(self.run + 1);
        (self.begun, self.due) = (false, self.allowed && self.run == RUN);
        Ok(())
    }

    /// Ends the run. The kernel cannot take back a datagram that was begun, so that one is sent
    /// empty, and its receiver ignores it.
    pub(super) fn reset(&mut self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        (self.run, self.due) = (0, false);
        if self.begun {
            sys::uncork(socket).inspect_err(|_| self.allowed = false)?;
            self.begun = false;
            self.misses += 1;
        }
        Ok(())
    }
}
