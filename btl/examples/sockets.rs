//! A whole transport written outside the crate, and the suite run on it between real processes.
//!
//! `cargo run -p tagwire-btl --example sockets` sends one message over it, and
//! `cargo test -p tagwire-btl --example sockets` runs the suite.
//!
//! A connection is two Unix packet sockets, one each way. Whoever is dialled dials back, unless it
//! has dialled already, so simultaneous connects need no tie-break.

use std::collections::{BTreeMap, VecDeque};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;

use btl::{Armed, Btl, Error, ErrorKind, Event, Identity, Inspect, Kind, Limits, Peer};
use btl::{Result, Secret, SendError};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags};

const MAX_MESSAGE: usize = 16 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A packet's first byte. A message's kind and bytes follow it.
const MESSAGE: u8 = 0;
const GOODBYE: u8 = 1;

/// What a socket in the epoll set is, above the 32 bits of its peer's number.
const NEWCOMER: u64 = 0;
const INCOMING: u64 = 1 << 32;
const OUTGOING: u64 = 2 << 32;

/// The endpoint's secret, and the abstract name of its listener.
type Address = [[u8; 16]; 2];

enum Connection {
    Dialled(OwnedFd),
    Up { incoming: OwnedFd, outgoing: OwnedFd, said_goodbye: bool },
    Over,
}

struct Sockets {
    identity: Identity,
    address: Address,
    listener: OwnedFd,
    epoll: OwnedFd,
    /// Accepted sockets that have not said who they are.
    newcomers: Vec<OwnedFd>,
    connections: BTreeMap<Peer, Connection>,
    news: VecDeque<Event<'static>>,
    packet: Vec<u8>,
    closing: bool,
}

fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, FLAGS, None)
}

fn parse(address: &[u8]) -> Option<Address> {
    let (secret, name) = address.split_first_chunk()?;
    Some([*secret, name.try_into().ok()?])
}

fn tag(role: u64, peer: Peer) -> EventData {
    EventData::new_u64(role | u64::from(peer.0))
}

/// Whether a send would not block. If it would, `epoll` reports when that changes.
fn has_room(epoll: &OwnedFd, outgoing: &OwnedFd, peer: Peer) -> bool {
    let mut set = [PollFd::new(outgoing, PollFlags::OUT)];
    let once = EventFlags::OUT | EventFlags::ONESHOT;
    rustix::event::poll(&mut set, Some(&Timespec::default())) == Ok(1)
        || epoll::modify(epoll, outgoing, tag(OUTGOING, peer), once).is_err()
}

impl Sockets {
    fn open(identity: Identity) -> Result<Self> {
        let address = [Secret::random()?.0, Secret::random()?.0];
        let listen = || -> Result<_, Errno> {
            let (listener, epoll) = (socket()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
            net::bind(&listener, &SocketAddrUnix::new_abstract_name(&address[1])?)?;
            net::listen(&listener, 1024)?;
            epoll::add(&epoll, &listener, EventData::new_u64(NEWCOMER), EventFlags::IN)?;
            Ok((listener, epoll))
        };
        let (listener, epoll) = listen().map_err(|error| Error::os("listening", error))?;
        Ok(Self {
            identity,
            address,
            listener,
            epoll,
            newcomers: Vec::new(),
            connections: BTreeMap::new(),
            news: VecDeque::new(),
            packet: vec![0; 2 + MAX_MESSAGE],
            closing: false,
        })
    }

    fn dial(&self, peer: Peer, [secret, name]: Address) -> Result<OwnedFd, Errno> {
        let outgoing = socket()?;
        net::connect(&outgoing, &SocketAddrUnix::new_abstract_name(&name)?)?;
        let hello = [&secret[..], &self.identity.me.0.to_ne_bytes(), self.address()].concat();
        net::send(&outgoing, &hello, SendFlags::NOSIGNAL)?;
        // With no other flag, only a hang-up is reported.
        epoll::add(&self.epoll, &outgoing, tag(OUTGOING, peer), EventFlags::ONESHOT)?;
        Ok(outgoing)
    }

    /// Accepts sockets, and reads the hellos that have arrived.
    fn accept_all(&mut self) {
        while let Ok(socket) = net::accept_with(&self.listener, FLAGS) {
            let newcomer = EventData::new_u64(NEWCOMER);
            if epoll::add(&self.epoll, &socket, newcomer, EventFlags::IN).is_ok() {
                self.newcomers.push(socket);
            }
        }
        for socket in mem::take(&mut self.newcomers) {
            let mut hello = [0; 64];
            match net::recv(&socket, &mut hello, RecvFlags::empty()) {
                Ok((len, _)) => _ = self.admit(socket, &hello[..len]),
                Err(Errno::AGAIN) => self.newcomers.push(socket),
                Err(_) => {}
            }
        }
    }

    /// Brings a connection up, or refuses it by dropping `incoming`.
    fn admit(&mut self, incoming: OwnedFd, hello: &[u8]) -> Option<()> {
        let (secret, rest) = hello.split_first_chunk()?;
        let (number, address) = rest.split_first_chunk()?;
        let peer = Peer(u32::from_ne_bytes(*number));
        let vacant = matches!(self.connections.get(&peer), None | Some(Connection::Dialled(_)));
        if Secret(*secret) != Secret(self.address[0]) || !self.identity.admits(peer) || !vacant {
            return None;
        }
        epoll::modify(&self.epoll, &incoming, tag(INCOMING, peer), EventFlags::IN).ok()?;
        let outgoing = match self.connections.remove(&peer) {
            Some(Connection::Dialled(outgoing)) => outgoing,
            _ => self.dial(peer, parse(address)?).ok()?,
        };
        self.connections.insert(peer, Connection::Up { incoming, outgoing, said_goodbye: false });
        self.news.push_back(Event::Connected { peer, limits: Limits::new(MAX_MESSAGE) });
        Some(())
    }

    fn receive(&mut self, peer: Peer) -> Option<Event<'_>> {
        let Connection::Up { incoming, .. } = self.connections.get(&peer)? else { return None };
        let len = match net::recv(incoming, &mut self.packet[..], RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            received => received.map_or(0, |(len, _)| len),
        };
        let end = match &self.packet[..len] {
            [MESSAGE, kind, data @ ..] => {
                return Some(Event::Message { peer, kind: Kind(*kind), data });
            }
            [GOODBYE] => Event::Closed { peer },
            _ => Event::Failed { peer, error: Error::new(ErrorKind::Lost, "the peer hung up") },
        };
        self.connections.insert(peer, Connection::Over);
        Some(end)
    }

    fn give_up(&mut self, peer: Peer, why: impl std::fmt::Display) {
        self.connections.remove(&peer);
        let error = Error::new(ErrorKind::Unreachable, format!("dialling {peer}: {why}"));
        self.news.push_back(Event::Unreachable { peer, error });
    }
}

impl Inspect for Sockets {
    fn family(&self) -> &'static str {
        "sockets"
    }
}

// SAFETY: it has no `Rma`, and invents no message.
unsafe impl Btl for Sockets {
    fn address(&self) -> &[u8] {
        self.address.as_flattened()
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = parse(address).filter(|_| self.identity.admits(peer));
        let address = address.ok_or_else(|| Error::new(ErrorKind::Invalid, "no such peer"))?;
        if !self.connections.contains_key(&peer) {
            match self.dial(peer, address) {
                Ok(outgoing) => _ = self.connections.insert(peer, Connection::Dialled(outgoing)),
                Err(error @ (Errno::CONNREFUSED | Errno::PIPE)) => self.give_up(peer, error),
                Err(error) => return Err(Error::os(format_args!("dialling {peer}"), error)),
            }
        }
        Ok(())
    }

    fn send_with(
        &mut self,
        peer: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        let (Some(Connection::Up { outgoing, .. }), false) =
            (self.connections.get(&peer), self.closing)
        else {
            return Err(SendError::NotConnected);
        };
        let room = self.packet[2..].get_mut(..len).ok_or(SendError::TooLong)?;
        if !has_room(&self.epoll, outgoing, peer) {
            return Err(SendError::Busy);
        }
        fill(room);
        self.packet[..2].copy_from_slice(&[MESSAGE, kind.0]);
        if net::send(outgoing, &self.packet[..2 + len], SendFlags::NOSIGNAL).is_err() {
            // The message is lost, so the connection must end. The peer's hang-up will tell us.
            let _ = net::shutdown(outgoing, net::Shutdown::Both);
        }
        Ok(())
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if self.news.is_empty() {
            // Asked for one socket at a time, epoll gives each its turn.
            let mut one = [MaybeUninit::uninit()];
            let (ready, _) = epoll::wait(&self.epoll, &mut one, Some(&Timespec::default())).ok()?;
            let tag = ready.first()?.data.u64();
            let (role, peer) = (tag & !u64::from(u32::MAX), Peer(tag as u32));
            if role == INCOMING {
                return self.receive(peer);
            }
            // Before a hang-up counts as a refusal: the peer may have dialled back and then left.
            self.accept_all();
            if role == OUTGOING
                && matches!(self.connections.get(&peer), Some(Connection::Dialled(_)))
            {
                self.give_up(peer, "it hung up");
            }
        }
        self.news.pop_front()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&mut self) -> Armed {
        if self.news.is_empty() { Armed::Idle } else { Armed::Ready }
    }

    fn disconnect(&mut self, peer: Peer) {
        self.connections.insert(peer, Connection::Over);
        self.news.retain(|event| match event {
            Event::Connected { peer: named, .. } | Event::Unreachable { peer: named, .. } => {
                *named != peer
            }
            _ => true,
        });
    }

    fn close(&mut self) -> Poll<()> {
        self.closing = true;
        let mut progress = Poll::Ready(());
        for (&peer, connection) in &mut self.connections {
            let Connection::Up { outgoing, said_goodbye: said @ false, .. } = connection else {
                continue;
            };
            *said = has_room(&self.epoll, outgoing, peer);
            if *said {
                // This fails only if the peer is gone.
                let _ = net::send(outgoing, &[GOODBYE], SendFlags::NOSIGNAL);
            } else {
                progress = Poll::Pending;
            }
        }
        progress
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let open = |me| Sockets::open(Identity::new(Peer(me), 2));
    let (mut sender, mut receiver) = (open(0)?, open(1)?);
    sender.connect(Peer(1), receiver.address())?;
    loop {
        if let Some(Event::Connected { peer, .. }) = sender.poll() {
            sender.send(peer, Kind(0), b"hello, ", b"world")?;
        }
        if let Some(Event::Message { peer, data, .. }) = receiver.poll() {
            println!("{peer} says {:?}", String::from_utf8_lossy(data));
            return Ok(());
        }
    }
}

#[cfg(test)]
btl::conformance::suite! {
    mod conformance: processes, [messages], Sockets::open
}
