//! The manager's side of PMI-1: a key-value store and a barrier.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// The limits that other managers have. Each counts a terminating NUL.
const MAX_NAME: usize = 256;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;
const MAX_LINE: usize = 4096;

/// Something that the supervisor has to act on.
#[derive(Debug)]
pub(super) enum Event {
    Abort {
        status: u8,
        message: String,
    },
    /// The rank does not speak the protocol, and has been disconnected.
    Violation(&'static str),
}

#[derive(Debug)]
struct Connection {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    in_barrier: bool,
    exited: bool,
}

#[derive(Debug)]
pub(super) struct Server {
    size: u32,
    connections: Vec<Connection>,
    store: HashMap<String, String>,
    in_barrier: u32,
    /// A rank that has exited outside the barrier, which therefore can never open again.
    missing: Option<usize>,
}

impl Server {
    pub(super) fn new(size: u32) -> Self {
        let one_host = ("PMI_process_mapping".to_owned(), format!("(vector,(0,1,{size}))"));
        Self {
            size,
            connections: Vec::new(),
            store: [one_host].into(),
            in_barrier: 0,
            missing: None,
        }
    }

    /// Takes on the next rank. Its socket must be non-blocking.
    pub(super) fn add(&mut self, socket: UnixStream) {
        let socket = Some(socket);
        self.connections.push(Connection {
            socket,
            unread: Vec::new(),
            in_barrier: false,
            exited: false,
        });
    }

    /// The sockets to watch, with their ranks.
    pub(super) fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let connections = self.connections.iter().enumerate();
        connections.filter_map(|(rank, c)| Some((rank, c.socket.as_ref()?.as_fd())))
    }

    /// Answers whatever `rank` has sent.
    pub(super) fn serve(&mut self, rank: usize) -> Option<Event> {
        let connection = &mut self.connections[rank];
        let mut buffer = [0; MAX_LINE];
        match connection.socket.as_ref()?.read(&mut buffer) {
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => connection.socket = None,
            Ok(len) => connection.unread.extend_from_slice(&buffer[..len]),
        }
        let mut text = std::mem::take(&mut connection.unread);
        let mut event = None;
        while let Some(end) = text.iter().position(|&byte| byte == b'\n') {
            let line = String::from_utf8_lossy(text.drain(..=end).as_slice()).into_owned();
            event = event.or(self.answer(rank, &line).err());
        }
        if text.len() > MAX_LINE {
            event = event.or(Some(Event::Violation("sent a PMI request that is too long")));
        }
        let connection = &mut self.connections[rank];
        connection.unread = text;
        if matches!(event, Some(Event::Violation(_))) {
            connection.socket = None;
        }
        event
    }

    /// Fails every barrier that `rank` can no longer enter.
    pub(super) fn exited(&mut self, rank: usize) {
        let connection = &mut self.connections[rank];
        connection.exited = true;
        if !connection.in_barrier {
            self.missing.get_or_insert(rank);
            self.settle_barrier();
        }
    }

    fn answer(&mut self, rank: usize, line: &str) -> Result<(), Event> {
        let fields = || line.split_whitespace().filter_map(|word| word.split_once('='));
        let field = |name| fields().find(|(key, _)| *key == name).map(|(_, value)| value);
        let reply = match field("cmd").unwrap_or_default() {
            "init" => {
                let rc = u8::from(field("pmi_version") != Some("1"));
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={rc}")
            }
            "get_maxes" => format!(
                "maxes rc=0 kvsname_max={MAX_NAME} keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"
            ),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname=tagwire{}", std::process::id()),
            "get_appnum" => "appnum rc=0 appnum=0".to_owned(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
            "put" => match (field("key"), field("value")) {
                (Some(key), Some(value)) if key.len() < MAX_KEY && value.len() < MAX_VALUE => {
                    self.store.insert(key.to_owned(), value.to_owned());
                    "put_result rc=0".to_owned()
                }
                _ => "put_result rc=1 msg=key_or_value_missing_or_too_long".to_owned(),
            },
            "get" => match field("key").and_then(|key| self.store.get(key)) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=key_not_found".to_owned(),
            },
            "barrier_in" => return self.enter_barrier(rank),
            "finalize" => "finalize_ack rc=0".to_owned(),
            "abort" => {
                let code = field("exitcode").and_then(|code| code.parse::<i32>().ok()).unwrap_or(1);
                // A multiple of 256 must not turn into success.
                let status = if code != 0 { (code as u8).max(1) } else { 0 };
                let message = unescape(field("message").unwrap_or_default());
                return Err(Event::Abort { status, message });
            }
            _ => return Err(Event::Violation("sent a PMI request that this launcher lacks")),
        };
        self.connections[rank].reply(&reply);
        Ok(())
    }

    fn enter_barrier(&mut self, rank: usize) -> Result<(), Event> {
        if std::mem::replace(&mut self.connections[rank].in_barrier, true) {
            return Err(Event::Violation("entered a PMI barrier that it was already in"));
        }
        self.in_barrier += 1;
        self.settle_barrier();
        Ok(())
    }

    fn settle_barrier(&mut self) {
        let reply = match self.missing {
            Some(rank) => format!("barrier_out rc=1 msg=rank_{rank}_exited_without_reaching_it"),
            None if self.in_barrier == self.size => "barrier_out rc=0".to_owned(),
            None => return,
        };
        self.in_barrier = 0;
        for (rank, connection) in self.connections.iter_mut().enumerate() {
            if std::mem::take(&mut connection.in_barrier) {
                connection.reply(&reply);
            }
            if connection.exited {
                self.missing.get_or_insert(rank);
            }
        }
    }
}

impl Connection {
    /// A client waits for each reply, so only one that is gone or broken can fail to take it. Its
    /// socket stays open for reading, where an abort may still be waiting.
    fn reply(&mut self, reply: &str) {
        if let Some(socket) = &mut self.socket
            && socket.write_all(format!("cmd={reply}\n").as_bytes()).is_err()
        {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
    }
}

/// Decodes the `%20` and the like with which the `pmi` crate fits a message into one word.
fn unescape(word: &str) -> String {
    let mut parts = word.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let escape = part.split_at_checked(2);
        match escape.and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
            None => bytes.extend("%".bytes().chain(part.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
