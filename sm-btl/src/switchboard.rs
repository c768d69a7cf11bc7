//! The sockets: listening, dialling, waking a peer and learning of its end.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use btl::{Error, Peer, Result};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a watched descriptor stands for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Line {
    /// The listener, or a caller that has not said who it is.
    Callers,
    /// The socket on which we greeted this peer.
    Own(Peer),
    /// The socket that this peer dialled while we were dialling it.
    Crossed(Peer),
    /// This peer's pidfd.
    Process(Peer),
}

impl Line {
    fn encode(self) -> epoll::EventData {
        let (tag, peer) = match self {
            Self::Callers => (0, Peer(0)),
            Self::Own(peer) => (1, peer),
            Self::Crossed(peer) => (2, peer),
            Self::Process(peer) => (3, peer),
        };
        epoll::EventData::new_u64(tag << 32 | u64::from(peer.0))
    }

    fn decode(data: epoll::EventData) -> Self {
        let peer = Peer(data.u64() as u32);
        match data.u64() >> 32 {
            0 => Self::Callers,
            1 => Self::Own(peer),
            2 => Self::Crossed(peer),
            _ => Self::Process(peer),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Switchboard {
    epoll: OwnedFd,
    listener: OwnedFd,
    /// Given up when descriptors run out, so that a caller gets an error instead of silence.
    spare: Option<OwnedFd>,
}

impl Switchboard {
    /// The most lines that one look reports.
    pub(crate) const BATCH: usize = 64;

    pub(crate) fn listen(name: &[u8; 16]) -> Result<Self> {
        let open = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let listener = socket()?;
            net::bind(&listener, &abstract_name(name)?)?;
            // The kernel lowers this to its own limit.
            net::listen(&listener, i32::MAX)?;
            // By edge, so that a caller whom we cannot accept does not keep us from sleeping.
            let interest = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&epoll, &listener, Line::Callers.encode(), interest)?;
            Ok(Self { epoll, listener, spare: Some(socket()?) })
        };
        open().map_err(|error: Errno| Error::os("listening on a Unix socket", error))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// The next caller, if there is one.
    pub(crate) fn accept(&mut self) -> Result<Option<OwnedFd>, Errno> {
        if self.spare.is_none() {
            self.spare = socket().ok();
        }
        loop {
            match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) => return Ok(Some(socket)),
                // The second is what a listener that has been shut down may say.
                Err(Errno::AGAIN | Errno::INVAL) => return Ok(None),
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Refuses further callers. Those already waiting can still be accepted.
    pub(crate) fn stop_listening(&self) {
        self.hang_up(&self.listener);
    }

    pub(crate) fn watch(&self, fd: &OwnedFd, line: Line) -> Result<()> {
        epoll::add(&self.epoll, fd, line.encode(), epoll::EventFlags::IN)
            .map_err(|error| Error::os("watching a peer", error))
    }

    /// Closing a descriptor would not do this while a forked child holds a copy.
    pub(crate) fn unwatch(&self, fd: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Ends a connection, whoever else holds a copy of the socket.
    pub(crate) fn hang_up(&self, socket: &OwnedFd) {
        self.unwatch(socket);
        let _ = net::shutdown(socket, Shutdown::Both);
    }

    /// The lines on which something has happened.
    pub(crate) fn ready(&self) -> impl ExactSizeIterator<Item = Line> + use<> {
        let blank =
            epoll::Event { flags: epoll::EventFlags::empty(), data: Line::Callers.encode() };
        let mut events = [blank; Self::BATCH];
        let count = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).unwrap_or(0);
        events.into_iter().take(count).map(|event| Line::decode(event.data))
    }
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

/// An abstract name is not in the file system, and goes when its socket does.
fn abstract_name(name: &[u8; 16]) -> Result<SocketAddrUnix, Errno> {
    let name = format!("tagwire-sm-{:032x}", u128::from_be_bytes(*name));
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

/// Connects to a listener, which need not be accepting. `AGAIN` means that its backlog is full.
pub(crate) fn dial(name: &[u8; 16]) -> Result<OwnedFd, Errno> {
    let socket = socket()?;
    net::connect(&socket, &abstract_name(name)?)?;
    Ok(socket)
}

/// Makes the other end readable. If this fails, it is readable already or gone.
pub(crate) fn knock(socket: &OwnedFd) {
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

/// Shows the other end a hang-up, and leaves this end able to see one.
pub(crate) fn stop_sending(socket: &OwnedFd) {
    let _ = net::shutdown(socket, Shutdown::Write);
}

/// Fails the other end's further sends. What it has sent can still be read.
pub(crate) fn stop_receiving(socket: &OwnedFd) {
    let _ = net::shutdown(socket, Shutdown::Read);
}

/// Discards knocks, and says whether the other end is still there.
pub(crate) fn drain(socket: &OwnedFd) -> bool {
    matches!(net::recv(socket, &mut [0; 256], RecvFlags::empty()), Ok((1.., _)) | Err(Errno::AGAIN))
}

/// Whether the process at the other end runs as our user.
pub(crate) fn is_same_user(socket: &OwnedFd) -> bool {
    credentials(socket).is_some_and(|credentials| credentials.uid == geteuid().as_raw())
}

/// The process at the other end, by its number in our PID namespace if it has one there.
pub(crate) fn pid(socket: &OwnedFd) -> Option<Pid> {
    Pid::from_raw(credentials(socket)?.pid)
}

/// A descriptor that becomes readable when the process at the other end has ended.
pub(crate) fn pidfd(socket: &OwnedFd) -> Result<OwnedFd, Errno> {
    // SAFETY: the option is an integer.
    match unsafe { option(socket, libc::SO_PEERPIDFD, -1) } {
        // SAFETY: the kernel has just made this descriptor for us.
        Some(fd) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        // Linux has had the option since 6.5.
        None => pidfd_open(pid(socket).ok_or(Errno::NOTSUP)?, PidfdFlags::empty()),
    }
}

/// Not rustix's, whose type cannot hold the pid 0 of a process in another namespace.
fn credentials(socket: &OwnedFd) -> Option<libc::ucred> {
    // SAFETY: the option is a `ucred`.
    unsafe { option(socket, libc::SO_PEERCRED, libc::ucred { pid: 0, uid: 0, gid: 0 }) }
}

/// # Safety
///
/// `T` is the type of the socket-level option `name`.
unsafe fn option<T>(socket: &OwnedFd, name: libc::c_int, mut value: T) -> Option<T> {
    let (fd, mut len) = (socket.as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which make a valid `T`.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &raw mut len)
    };
    (status == 0).then_some(value)
}
