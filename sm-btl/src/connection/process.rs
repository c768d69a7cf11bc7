//! The process at the other end of a socket: who it is, and whether it has ended.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::sockopt::{PeerCredentials, PeerPidfd};
use nix::sys::socket::{UnixCredentials, getsockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{fstat, fstatfs};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

/// The file system that holds pidfds since Linux 6.9, and gives each process an inode of its own.
const PIDFS_MAGIC: u64 = 0x5049_4446;

/// Names a process without holding a descriptor, and is not fooled by the reuse of its pid.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ProcessId {
    pid: Pid,
    serial: u64,
}

impl ProcessId {
    /// Names the process of `pidfd`, if it can be found again by `pid`.
    pub(crate) fn new(pid: Pid, pidfd: &OwnedFd) -> Option<Self> {
        let id = Self { pid, serial: serial(pidfd)? };
        id.has_ended().is_some().then_some(id)
    }

    /// Whether the process has ended. `None` if that cannot be found out now, as when descriptors
    /// have run out.
    pub(crate) fn has_ended(self) -> Option<bool> {
        match pidfd_open(self.pid, PidfdFlags::empty()) {
            Ok(pidfd) => Some(has_ended(&pidfd) || serial(&pidfd)? != self.serial),
            // `INVAL` and `NOENT` mean that the pid now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Some(true),
            Err(_) => None,
        }
    }
}

/// A number that differs between processes that have had the same pid.
fn serial(pidfd: &OwnedFd) -> Option<u64> {
    if fstatfs(pidfd).ok()?.f_type as u64 == PIDFS_MAGIC {
        return Some(fstat(pidfd).ok()?.st_ino);
    }
    start_time(pidfd)
}

fn start_time(pidfd: &OwnedFd) -> Option<u64> {
    // This gives the pid in the namespace of /proc, which need not be ours.
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    let pid = info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim();
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The program's name may hold any bytes. The start time is the twentieth field after it.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(19)?.parse().ok()
}

pub(crate) fn has_ended(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Whether the process at the other end runs as our user.
pub(crate) fn is_same_user(socket: &OwnedFd) -> bool {
    credentials(socket).is_some_and(|credentials| credentials.uid() == geteuid().as_raw())
}

/// The process at the other end, by its number in our PID namespace if it has one there.
pub(crate) fn pid(socket: &OwnedFd) -> Option<Pid> {
    Pid::from_raw(credentials(socket)?.pid())
}

/// A descriptor that becomes readable when the process at the other end has ended. `SRCH` means
/// that it has already.
pub(crate) fn pidfd(socket: &OwnedFd) -> Result<OwnedFd, Errno> {
    match getsockopt(socket, PeerPidfd).map_err(|error| Errno::from_raw_os_error(error as i32)) {
        Ok(pidfd) => Ok(pidfd),
        // Some versions of Linux give `INVAL` for a process that has been reaped.
        Err(Errno::SRCH | Errno::INVAL) => Err(Errno::SRCH),
        // Before Linux 6.5 the option does not exist.
        Err(_) => pidfd_open(pid(socket).ok_or(Errno::NOTSUP)?, PidfdFlags::empty()),
    }
}

/// This uses nix, because rustix's type cannot hold the pid 0 of a process in another namespace.
fn credentials(socket: &OwnedFd) -> Option<UnixCredentials> {
    getsockopt(socket, PeerCredentials).ok()
}

#[cfg(test)]
mod tests {
    use rustix::process::{getpid, getppid};

    use super::*;

    #[test]
    fn another_process_under_the_same_pid_counts_as_an_end() {
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
        let id = ProcessId::new(getpid(), &pidfd).unwrap();
        assert_eq!(id.has_ended(), Some(false));
        assert_eq!(ProcessId { serial: id.serial + 1, ..id }.has_ended(), Some(true));
    }

    #[test]
    fn a_parent_started_no_later_than_its_child() {
        let started = |pid| start_time(&pidfd_open(pid, PidfdFlags::empty()).unwrap()).unwrap();
        assert!(started(getpid()) > 0);
        assert!(getppid().is_none_or(|parent| started(parent) <= started(getpid())));
    }
}
