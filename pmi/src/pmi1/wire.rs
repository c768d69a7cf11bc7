//! Sending lines and reading replies, never for longer than the time-out.

use std::io;
use std::os::fd::OwnedFd;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::socket::{Failure, Socket};
use crate::manager::Awaited;
use crate::{Error, Result};

/// Several times the longest reply that any request of ours can draw.
const MAX_LINE: usize = 8192;

#[derive(Debug)]
pub(super) struct Wire {
    socket: Arc<Socket>,
    timeout: Duration,
    unread: Vec<u8>,
}

impl Wire {
    pub(super) fn new(socket: OwnedFd, timeout: Duration) -> Self {
        Self { socket: Arc::new(Socket::new(socket)), timeout, unread: Vec::new() }
    }

    pub(super) fn socket(&self) -> Arc<Socket> {
        Arc::clone(&self.socket)
    }

    /// Sends `request` and reads its reply, which must be a successful `command`.
    pub(super) fn call<'a>(
        &mut self,
        request: &str,
        command: &str,
        awaited: Awaited<'a>,
    ) -> Result<Reply<'a>> {
        let socket = self.socket();
        let _request = socket.lock_request();
        let sent = socket.send(format!("{request}\n").as_bytes(), self.deadline());
        sent.map_err(|failure| self.explain(failure, awaited))?;
        self.receive(command, awaited)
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

    fn read_line(&mut self, awaited: Awaited<'_>) -> Result<String> {
        let deadline = self.deadline();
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
            let received = self.socket.receive(&mut buffer, deadline);
            match received.map_err(|failure| self.explain(failure, awaited))? {
                0 => return Err(lost(awaited, io::Error::other("it closed the connection"))),
                len => self.unread.extend_from_slice(&buffer[..len]),
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout)
    }

    fn explain(&self, failure: Failure, awaited: Awaited<'_>) -> Error {
        match failure {
            Failure::TimedOut => {
                Error::Timeout { awaited: awaited.to_string(), after: self.timeout }
            }
            Failure::Broken(errno) => lost(awaited, errno.into()),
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
