//! The manager's side of PMI-1: a key-value store and a barrier.

use std::collections::HashMap;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::Pid;

/// The limits that other managers have. Each counts a terminating NUL.
const MAX_NAME: usize = 256;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;
const MAX_LINE: usize = 4096;

/// Something that the supervisor has to act on.
#[derive(Debug)]
pub(super) enum Event {
    /// This process has joined the job as the rank.
    Joined(Option<Pid>),
    Finalized,
    /// The rank is about to cut its connections, and waits for [`Server::let_leave`]. This request
    /// is our own extension, which the reply to `init` offers.
    Leaving {
        panicking: bool,
    },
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
    appnum: usize,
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

    /// Takes on the next rank, which runs the job's program number `appnum`. Its socket must be
    /// non-blocking.
    pub(super) fn add(&mut self, socket: UnixStream, appnum: usize) {
        let socket = Some(socket);
        self.connections.push(Connection {
            socket,
            appnum,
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
    pub(super) fn serve(&mut self, rank: usize) -> Vec<Event> {
        let sender = self.connections[rank].read();
        let mut text = std::mem::take(&mut self.connections[rank].unread);
        let mut events = Vec::new();
        while let Some(end) = text.iter().position(|&byte| byte == b'\n') {
            let line = String::from_utf8_lossy(text.drain(..=end).as_slice()).into_owned();
            events.extend(self.answer(rank, sender, &line));
        }
        if text.len() > MAX_LINE {
            events.push(Event::Violation("sent a PMI request that is too long"));
        }
        if let Some(at) = events.iter().position(|event| matches!(event, Event::Violation(_))) {
            events.truncate(at + 1);
            self.connections[rank].socket = None;
        } else {
            self.connections[rank].unread = text;
        }
        events
    }

    pub(super) fn let_leave(&mut self, rank: usize) {
        self.connections[rank].reply("leaving_ack rc=0");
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

    fn answer(&mut self, rank: usize, sender: Option<Pid>, line: &str) -> Option<Event> {
        let fields = || line.split_whitespace().filter_map(|word| word.split_once('='));
        let field = |name| fields().find(|(key, _)| *key == name).map(|(_, value)| value);
        let mut event = None;
        let reply = match field("cmd").unwrap_or_default() {
            "init" => {
                let rc = u8::from(field("pmi_version") != Some("1"));
                event = (rc == 0).then_some(Event::Joined(sender));
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={rc} tagwire_leaving=1")
            }
            "get_maxes" => format!(
                "maxes rc=0 kvsname_max={MAX_NAME} keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"
            ),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname=tagwire{}", std::process::id()),
            "get_appnum" => format!("appnum rc=0 appnum={}", self.connections[rank].appnum),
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
            "finalize" => {
                event = Some(Event::Finalized);
                "finalize_ack rc=0".to_owned()
            }
            "leaving" => return Some(Event::Leaving { panicking: field("panic").is_some() }),
            "abort" => {
                let code = field("exitcode").and_then(|code| code.parse::<i32>().ok()).unwrap_or(1);
                // A multiple of 256 must not turn into success.
                let status = if code != 0 { (code as u8).max(1) } else { 0 };
                let message = unescape(field("message").unwrap_or_default());
                return Some(Event::Abort { status, message });
            }
            _ => return Some(Event::Violation("sent a PMI request that this launcher lacks")),
        };
        self.connections[rank].reply(&reply);
        event
    }

    fn enter_barrier(&mut self, rank: usize) -> Option<Event> {
        if std::mem::replace(&mut self.connections[rank].in_barrier, true) {
            return Some(Event::Violation("entered a PMI barrier that it was already in"));
        }
        self.in_barrier += 1;
        self.settle_barrier();
        None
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
    /// Adds what has arrived to `unread`, and returns the process that sent it.
    fn read(&mut self) -> Option<Pid> {
        let mut buffer = [0; MAX_LINE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (socket, data) = (self.socket.as_ref()?, &mut [IoSliceMut::new(&mut buffer)]);
        match recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC).map(|it| it.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Ok(0) | Err(_) => {
                self.socket = None;
                return None;
            }
            Ok(len) => self.unread.extend_from_slice(&buffer[..len]),
        }
        control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmCredentials(sender) => Some(sender.pid),
            _ => None,
        })
    }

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
