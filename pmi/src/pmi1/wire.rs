//! Sending lines and reading replies, never for longer than the time-out.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::str::FromStr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::manager::Awaited;
use crate::{Error, Result};

/// Several times the longest reply that any request of ours can draw.
const MAX_LINE: usize = 8192;

#[derive(Debug)]
pub(super) struct Wire {
    socket: OwnedFd,
    timeout: Duration,
    unread: Vec<u8>,
}

impl Wire {
    pub(super) fn new(socket: OwnedFd, timeout: Duration) -> Self {
        Self { socket, timeout, unread: Vec::new() }
    }

    /// Sends `request` and reads its reply, which must be a successful `command`.
    pub(super) fn call<'a>(
        &mut self,
        request: &str,
        command: &str,
        awaited: Awaited<'a>,
    ) -> Result<Reply<'a>> {
        self.send(request, awaited)?;
        self.receive(command, awaited)
    }

    pub(super) fn send(&mut self, request: &str, awaited: Awaited<'_>) -> Result<()> {
        let start = Instant::now();
        let line = format!("{request}\n");
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let attempt = || send(&self.socket, unsent, flags);
            unsent = &unsent[self.when_ready(PollFlags::OUT, start, awaited, attempt)?..];
        }
        Ok(())
    }

    pub(super) fn receive<'a>(&mut self, command: &str, awaited: Awaited<'a>) -> Result<Reply<'a>> {
        let reply = Reply { line: self.read_line(awaited)?, awaited };
        if reply.field("cmd")? != command {
            return Err(reply.unexpected());
        }
        match reply.find("rc") {
            None | Some("0") => Ok(reply),
            Some(code) => Err(Error::Refused {
                awaited: awaited.to_string(),
                reason: reply.find("msg").map_or(format!("code {code}"), |m| m.replace('_', " ")),
            }),
        }
    }

    /// The process that made the socket, if it is a local one that this process can see.
    pub(super) fn peer_pid(&self) -> Option<u32> {
        // Not through rustix, whose process ids cannot be the 0 that stands for "unknown".
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, out) = (self.socket.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the kernel writes at most `len` bytes of plain integers to `peer`.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
        u32::try_from(peer.pid).ok().filter(|&pid| pid != 0)
    }

    fn read_line(&mut self, awaited: Awaited<'_>) -> Result<String> {
        let start = Instant::now();
        let mut buffer = [0; 1024];
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8_lossy(&self.unread[..end]).into_owned();
                self.unread.drain(..=end);
                return Ok(line);
            }
            if self.unread.len() > MAX_LINE {
                let answer = format!("a line of more than {MAX_LINE} bytes");
                return Err(Error::Protocol { awaited: awaited.to_string(), answer });
            }
            let attempt = || Ok(recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT)?.0);
            match self.when_ready(PollFlags::IN, start, awaited, attempt)? {
                0 => return Err(lost(awaited, io::Error::other("it closed the connection"))),
                len => self.unread.extend_from_slice(&buffer[..len]),
            }
        }
    }

    /// Repeats a non-blocking `attempt`, sleeping in between, until the time-out after `start`.
    fn when_ready(
        &self,
        ready: PollFlags,
        start: Instant,
        awaited: Awaited<'_>,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize> {
        loop {
            match attempt() {
                Err(Errno::AGAIN | Errno::INTR) => {}
                result => return result.map_err(|errno| lost(awaited, errno.into())),
            }
            let Some(left) = self.timeout.checked_sub(start.elapsed()) else {
                return Err(Error::Timeout { awaited: awaited.to_string(), after: self.timeout });
            };
            let left = Timespec::try_from(left).ok();
            match poll(&mut [PollFd::new(&self.socket, ready)], left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(lost(awaited, errno.into())),
            }
        }
    }
}

fn lost(awaited: Awaited<'_>, cause: io::Error) -> Error {
    Error::Disconnected { awaited: awaited.to_string(), cause }
}

/// One line from the manager. Its fields come in any order, and there may be extra ones.
#[derive(Debug)]
pub(super) struct Reply<'a> {
    line: String,
    awaited: Awaited<'a>,
}

impl Reply<'_> {
    pub(super) fn field(&self, name: &str) -> Result<&str> {
        self.find(name).ok_or_else(|| self.unexpected())
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        self.field(name)?.parse().map_err(|_| self.unexpected())
    }

    pub(super) fn unexpected(&self) -> Error {
        Error::Protocol { awaited: self.awaited.to_string(), answer: format!("{:?}", self.line) }
    }

    fn find(&self, name: &str) -> Option<&str> {
        self.line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
}
