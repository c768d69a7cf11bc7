//! Wake-ups, which are empty datagrams. Two sockets serve any number of peers.

use std::mem;
use std::os::fd::OwnedFd;

use btl::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use super::sockets::{ControlSockets, FLAGS, SocketSource};
use crate::connection::instance::InstanceId;

/// The most wake-ups read in one go. Any others keep the socket readable.
const BATCH: usize = 64;

#[derive(Debug)]
pub(crate) struct Waker {
    me: InstanceId,
    receiver: OwnedFd,
    /// The socket that sends wake-ups. It is `None` only while a new one cannot be made.
    sender: Option<OwnedFd>,
    /// The endpoints that could not be woken for lack of memory or of a descriptor.
    unsent: Vec<InstanceId>,
}

impl Waker {
    pub(crate) fn open(me: InstanceId, sockets: &ControlSockets) -> Result<Self> {
        let open = || {
            let receiver = socket()?;
            net::bind(&receiver, &me.wakeups())?;
            sockets.watch(&receiver, SocketSource::Wakeups)?;
            Ok(Self { me, receiver, sender: Some(socket()?), unsent: Vec::new() })
        };
        open().map_err(|error: Errno| Error::os("opening a Unix socket", error))
    }

    /// Makes the descriptor of `instance` readable, unless that endpoint is gone.
    pub(crate) fn wake(&mut self, instance: InstanceId) {
        if self.try_wake(instance) {
            return;
        }
        // An unread datagram counts against the buffer of the socket that sent it, and a few
        // hundred fill that buffer. So start a new socket: the old one's datagrams are still
        // delivered after it is closed.
        self.sender = None;
        if !self.try_wake(instance) && !self.unsent.contains(&instance) {
            self.unsent.push(instance);
        }
    }

    fn try_wake(&mut self, instance: InstanceId) -> bool {
        let Some(sender) = self.sender() else { return false };
        let has_room = || {
            poll(&mut [PollFd::new(sender, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
        };
        let send = || net::sendto(sender, &[], SendFlags::NOSIGNAL, &instance.wakeups());
        match send() {
            // `AGAIN` means that our buffer or the receiver's queue is full. Only we fill our
            // buffer, so if it had room just before a failed send, the receiver's queue is full,
            // and its descriptor is readable already.
            Err(Errno::AGAIN) => has_room() && matches!(send(), Ok(_) | Err(Errno::AGAIN)),
            Err(Errno::NOBUFS | Errno::NOMEM) => false,
            _ => true,
        }
    }

    fn sender(&mut self) -> Option<&OwnedFd> {
        if self.sender.is_none() {
            self.sender = socket().ok();
        }
        self.sender.as_ref()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(crate) fn resend(&mut self) {
        mem::take(&mut self.unsent).into_iter().for_each(|instance| self.wake(instance));
    }

    /// Discards the wake-ups that have come.
    pub(crate) fn drain(&self) {
        let receive = |_| net::recv(&self.receiver, &mut [0], RecvFlags::empty()).map(drop);
        let _ = (0..BATCH).try_for_each(receive);
    }

    /// Whether the sockets of `instance` are certainly closed. This sends nothing and wakes nobody.
    pub(crate) fn is_closed(&mut self, instance: InstanceId) -> bool {
        let me = self.me;
        // Check our own name too. If this thread has moved to another network namespace, every name
        // is missing, and that says nothing about the peer.
        self.sender().is_some_and(|sender| {
            net::connect(sender, &instance.wakeups()) == Err(Errno::CONNREFUSED)
                && net::connect(sender, &me.wakeups()).is_ok()
        })
    }
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_wake_up_is_lost_however_many_are_unread() {
        let open = |_| {
            let instance = InstanceId::new().unwrap();
            let sockets = ControlSockets::listen(instance).unwrap();
            (Waker::open(instance, &sockets).unwrap(), sockets)
        };
        let ((mut waker, _), sleepers) = (open(0), (0..60).map(open).collect::<Vec<_>>());
        for (sleeper, sockets) in &sleepers {
            (0..20).for_each(|_| waker.wake(sleeper.me));
            assert_eq!(sockets.ready().len(), 1);
        }
        assert!(!waker.has_unsent());
    }
}
