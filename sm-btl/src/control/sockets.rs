//! The stream sockets on which hellos travel, and the epoll set that an endpoint sleeps on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use btl::{Error, Peer, Result};
use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType};

use crate::connection::instance::InstanceId;

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// How many descriptors are held in reserve: one to accept an initiator's socket, and one to
/// receive its segment, in which it is told of the refusal.
const SPARES: usize = 2;

/// What a descriptor in the epoll set stands for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum SocketSource {
    /// The listener, or an accepted socket whose hello has not come yet.
    Listener,
    /// The socket to which peers send wake-ups.
    Wakeups,
    /// A socket whose other end this peer holds.
    Socket(Peer),
    /// This peer's pidfd.
    Process(Peer),
}

impl SocketSource {
    fn encode(self) -> epoll::EventData {
        let (tag, peer) = match self {
            Self::Listener => (0, Peer(0)),
            Self::Wakeups => (1, Peer(0)),
            Self::Socket(peer) => (2, peer),
            Self::Process(peer) => (3, peer),
        };
        epoll::EventData::new_u64(tag << 32 | u64::from(peer.0))
    }

    fn decode(data: epoll::EventData) -> Self {
        let peer = Peer(data.u64() as u32);
        match data.u64() >> 32 {
            0 => Self::Listener,
            1 => Self::Wakeups,
            2 => Self::Socket(peer),
            _ => Self::Process(peer),
        }
    }
}

#[derive(Debug)]
pub(crate) struct ControlSockets {
    epoll: OwnedFd,
    listener: OwnedFd,
    /// These are closed when descriptors run out, so that an initiator gets an error instead of
    /// silence.
    spares: Vec<OwnedFd>,
}

impl ControlSockets {
    /// The most descriptors that one call of `ready` reports.
    pub(crate) const BATCH: usize = 32;

    pub(crate) fn listen(instance: InstanceId) -> Result<Self> {
        let open = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let listener = socket()?;
            net::bind(&listener, &instance.listener())?;
            // The kernel lowers this to its own limit.
            net::listen(&listener, i32::MAX)?;
            let mut sockets = Self { epoll, listener, spares: Vec::new() };
            sockets.watch(&sockets.listener, SocketSource::Listener)?;
            sockets.restore_spares()?;
            Ok(sockets)
        };
        open().map_err(|error: Errno| Error::os("listening on a Unix socket", error))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Frees a descriptor, and says whether there was one left to free.
    pub(crate) fn release_spare(&mut self) -> bool {
        self.spares.pop().is_some()
    }

    pub(crate) fn restore_spares(&mut self) -> Result<(), Errno> {
        while self.spares.len() < SPARES {
            self.spares.push(fcntl_dupfd_cloexec(&self.listener, 0)?);
        }
        Ok(())
    }

    /// Accepts the next initiator's socket, if there is one.
    pub(crate) fn accept(&mut self) -> Result<Option<OwnedFd>, Errno> {
        loop {
            match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) => return Ok(Some(socket)),
                // A listener that has been shut down may give `INVAL`.
                Err(Errno::AGAIN | Errno::INVAL) => return Ok(None),
                Err(Errno::MFILE | Errno::NFILE) if self.release_spare() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Refuses further initiators. Those already waiting can still be accepted.
    pub(crate) fn stop_listening(&self) {
        self.hang_up(&self.listener);
    }

    pub(crate) fn watch(&self, fd: &OwnedFd, source: SocketSource) -> Result<(), Errno> {
        let interest = match source {
            // Edge-triggered, so that an initiator that we cannot serve yet does not keep us from
            // sleeping.
            SocketSource::Listener => epoll::EventFlags::IN | epoll::EventFlags::ET,
            _ => epoll::EventFlags::IN,
        };
        epoll::add(&self.epoll, fd, source.encode(), interest)
    }

    /// Removes `fd` from the epoll set. Closing it would not do that while a forked child holds a
    /// copy.
    pub(crate) fn unwatch(&self, fd: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Ends a connection, whoever else holds a copy of the socket.
    pub(crate) fn hang_up(&self, socket: &OwnedFd) {
        self.unwatch(socket);
        let _ = net::shutdown(socket, Shutdown::Both);
    }

    /// The descriptors on which something has happened.
    pub(crate) fn ready(&self) -> impl ExactSizeIterator<Item = SocketSource> + use<> {
        let blank = epoll::Event {
            flags: epoll::EventFlags::empty(),
            data: SocketSource::Listener.encode(),
        };
        let mut events = [blank; Self::BATCH];
        let count = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).unwrap_or(0);
        events.into_iter().take(count).map(|event| SocketSource::decode(event.data))
    }
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

/// Connects to a listener, which need not be accepting. `AGAIN` means that its backlog is full.
pub(crate) fn dial(instance: InstanceId) -> Result<OwnedFd, Errno> {
    let socket = socket()?;
    net::connect(&socket, &instance.listener())?;
    Ok(socket)
}

/// Makes the other end's further sends fail. What it has sent already can still be read.
pub(crate) fn stop_receiving(socket: &OwnedFd) {
    let _ = net::shutdown(socket, Shutdown::Read);
}

/// Whether the other end is still open. It sends nothing after its hello, so data counts as closed.
pub(crate) fn is_open(socket: &OwnedFd) -> bool {
    net::recv(socket, &mut [0], RecvFlags::empty()) == Err(Errno::AGAIN)
}
