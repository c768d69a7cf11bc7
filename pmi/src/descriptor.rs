//! Using a descriptor of which only the number is known, and which may not even be open.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SocketType, sockopt};

use crate::{Error, Result};

/// Takes a copy of the launcher's socket, and keeps it from programs that this one starts.
///
/// Those programs still inherit `PMI_FD`, and may have opened something else under its number.
/// What was inherited cannot be close-on-exec, which tells it from nearly all that was not.
pub(crate) fn inherited_socket(fd: RawFd) -> Result<OwnedFd> {
    let not_ours = || Error::Environment {
        variable: "PMI_FD",
        problem: format!(
            "is {fd}, but no such socket was inherited; if a wrapper starts this program it must \
             leave the descriptor open, and if a rank does it should unset the PMI_* variables"
        ),
    };
    // SAFETY: reading a descriptor's flags is harmless whatever the number.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } != 0 {
        return Err(not_ours());
    }
    // SAFETY: the descriptor is open, and the launcher set it aside for this protocol, so nothing
    // else in the process closes it. It is borrowed, never closed, in case that is untrue.
    let original = unsafe { BorrowedFd::borrow_raw(fd) };
    if sockopt::socket_type(original) != Ok(SocketType::STREAM) {
        return Err(not_ours());
    }
    fcntl_setfd(original, FdFlags::CLOEXEC).map_err(|errno| Error::Resources(errno.into()))?;
    original.try_clone_to_owned().map_err(Error::Resources)
}

/// The process that made the socket `fd`, if it is a local one that this process can see.
pub(crate) fn peer_pid(fd: RawFd) -> Option<u32> {
    // Not through rustix, whose process ids cannot be the 0 that stands for "unknown".
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let out = (&raw mut peer).cast();
    // SAFETY: whatever the number, the kernel writes at most `len` bytes of integers to `peer`.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    u32::try_from(peer.pid).ok().filter(|&pid| pid != 0)
}
