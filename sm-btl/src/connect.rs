//! Making connections.
//!
//! Each side makes the ring that it will write and hands it over in a hello: the dialler on the
//! socket that it dialled, the other side in reply. A side is connected as soon as its own hello
//! is in the kernel, so it never waits for a peer that is computing. When both dial at once, each
//! hello stands for the reply to the other.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use btl::{Error, ErrorKind, Peer, Result, Secret};
use rustix::io::Errno;

use crate::config::limits;
use crate::doorbell::Doorbell;
use crate::endpoint::{Notice, SmBtl};
use crate::hello::{Address, Heard, Hello, VERSION};
use crate::link::{Link, Phase, Theirs, blame};
use crate::ring::{Reader, Writer};
use crate::rma::Transfers;
use crate::segment::Segment;
use crate::switchboard::{self, Line};

/// The most callers that may be silent at once, besides one for each peer. One more pushes out the
/// oldest. Peers must not do that to each other while the kernel holds their hellos back: one that
/// sends just as it is pushed out counts itself as connected, and then fails.
const SILENT_CALLERS: usize = 64;

/// The most callers taken in one go: the kernel's default limit on a backlog.
const BACKLOG: usize = 4096;

/// A hello of ours that has yet to be sent.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub(crate) peer: Peer,
    writer: Writer,
    memory: OwnedFd,
    route: Route,
}

#[derive(Debug)]
enum Route {
    /// To a listener, on this socket once its backlog has had room.
    Dial(Address, Option<OwnedFd>),
    /// To a caller that has greeted us.
    Reply(OwnedFd, Hello, Theirs),
}

impl SmBtl {
    pub(crate) fn start_dialling(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = bytemuck::try_pod_read_unaligned::<Address>(address).ok();
        let Some(address) = address.filter(|address| address.version[..2] == VERSION[..2]) else {
            return Err(blame(peer, ErrorKind::Invalid, "that is not an sm address"));
        };
        if !self.identity.admits(peer) {
            return Err(blame(peer, ErrorKind::Invalid, "no other endpoint has that number"));
        }
        if self.links.get(peer).is_some() || self.is_over(peer) || self.attempt(peer).is_some() {
            return Ok(());
        }
        if address.version != VERSION {
            self.give_up(peer, "it runs another version");
        } else if address.host != self.address.host {
            self.give_up(peer, "it is on another host");
        } else {
            let attempt = self.prepare(peer, Route::Dial(address, None))?;
            self.pursue(attempt)?;
        }
        Ok(())
    }

    fn is_over(&self, peer: Peer) -> bool {
        self.closed || self.over.contains(&peer)
    }

    fn attempt(&self, peer: Peer) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.peer == peer)
    }

    fn prepare(&mut self, peer: Peer, route: Route) -> Result<Attempt> {
        let made = self.counters.rings_made + self.attempts.len() as u64;
        let (segment, memory) = Segment::create(self.config.capacity(made))?;
        Ok(Attempt { peer, writer: Writer::new(segment, self.tuner), memory, route })
    }

    /// Sends the hello, or keeps the attempt for later.
    fn pursue(&mut self, mut attempt: Attempt) -> Result<()> {
        let peer = attempt.peer;
        let replying = matches!(attempt.route, Route::Reply(..));
        match self.greet(&mut attempt) {
            Ok(()) => return self.establish(attempt),
            // The caller has gone already, but its messages are still to be delivered.
            Err(Errno::PIPE | Errno::CONNRESET) if replying => return self.establish(attempt),
            // All of a user's descriptors in transit count against one `ulimit -n`.
            Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::PIPE | Errno::CONNRESET) => {
                self.counters.connect_retries += 1;
                self.attempts.push(attempt);
            }
            Err(Errno::CONNREFUSED) => {
                self.give_up(peer, "it has ended, or is in another network namespace");
            }
            Err(Errno::ACCESS | Errno::PERM) if !replying => {
                self.give_up(peer, "it belongs to another user, or a security policy forbids it");
            }
            Err(error) => return Err(Error::os(format_args!("connecting to {peer}"), error)),
        }
        Ok(())
    }

    fn greet(&self, attempt: &mut Attempt) -> Result<(), Errno> {
        let hello = |secret| Hello {
            version: VERSION,
            from: self.identity.me.0,
            to: attempt.peer.0,
            capacity: attempt.writer.segment().capacity() as u32,
            secret,
            enrolled: self.inbox.enrolled.into(),
            cross_memory: self.rma.is_on().into(),
            beacon: self.rma.beacon(),
        };
        let memory = [attempt.memory.as_fd(), self.doorbell_memory.as_fd()];
        match &mut attempt.route {
            Route::Reply(socket, ..) => hello(self.address.secret).send(socket.as_fd(), memory),
            Route::Dial(address, kept) => {
                let socket = kept.take().map_or_else(|| switchboard::dial(&address.name), Ok)?;
                // Once its owner has gone, anyone may take a name.
                if !switchboard::is_same_user(&socket) {
                    return Err(Errno::ACCESS);
                }
                let sent = hello(address.secret).send(socket.as_fd(), memory);
                // A listener that tired of our silence has to be dialled again.
                *kept = (!matches!(sent, Err(Errno::PIPE | Errno::CONNRESET))).then_some(socket);
                sent
            }
        }
    }

    fn give_up(&mut self, peer: Peer, why: &str) {
        self.report_unreachable(peer, blame(peer, ErrorKind::Unreachable, why));
    }

    fn report_unreachable(&mut self, peer: Peer, error: Error) {
        // If it dialled us before it went, that connection's events come instead.
        self.admit_callers();
        if self.links.get(peer).is_none() && !self.is_over(peer) && self.attempt(peer).is_none() {
            self.notify(Notice::Unreachable(peer, error));
        }
    }

    /// Tries the attempts that were put off, and the callers that could not be accepted.
    pub(crate) fn retry(&mut self) {
        if self.callers_waiting {
            self.admit_callers();
        }
        for _ in 0..self.attempts.len() {
            if self.attempts.is_empty() {
                break;
            }
            let attempt = self.attempts.remove(0);
            let (peer, replying) = (attempt.peer, matches!(attempt.route, Route::Reply(..)));
            match self.pursue(attempt) {
                Ok(()) => {}
                Err(error) if replying => self.turn_away(peer, &error),
                Err(error) => self.report_unreachable(peer, error),
            }
        }
    }

    fn establish(&mut self, Attempt { peer, writer, memory, route }: Attempt) -> Result<()> {
        // The pidfd may need this descriptor's place.
        drop(memory);
        let (socket, greeting) = match route {
            Route::Dial(_, socket) => (socket.expect("the hello went out on it"), None),
            Route::Reply(socket, hello, theirs) => (socket, Some((hello, theirs))),
        };
        self.switchboard.watch(&socket, Line::Own(peer))?;
        let pidfd = switchboard::pidfd(&socket);
        let gone = matches!(pidfd, Err(Errno::SRCH));
        let pidfd = pidfd.ok().filter(|fd| self.switchboard.watch(fd, Line::Process(peer)).is_ok());

        let ours = writer.segment().clone();
        self.counters.unwatched_peers += u64::from(pidfd.is_none() && !gone);
        self.counters.rings_made += 1;
        self.counters.small_rings += u64::from(ours.capacity() < self.config.ring_size);
        self.notify_connected(peer, ours.capacity());
        self.writers.get_or_insert_with(peer, || writer);
        self.links.get_or_insert_with(peer, || Link {
            phase: Phase::Up,
            transfers: Transfers::new(switchboard::pid(&socket), self.tuner.reserves),
            socket,
            crossed: None,
            pidfd,
            ours,
            theirs: None,
            gone,
            refused: None,
        });
        if let Some((hello, theirs)) = greeting {
            self.attach(peer, &hello, theirs);
        }
        if gone {
            self.start_draining(peer);
        }
        Ok(())
    }

    fn attach(&mut self, peer: Peer, hello: &Hello, theirs: Theirs) {
        let Some(link) = self.links.get_mut(peer) else { return };
        self.inbox.add(peer, Reader::new(theirs.segment.clone(), self.tuner), hello.enrolled != 0);
        link.transfers.meet(hello);
        link.theirs = Some(theirs);
    }

    /// Reads the reply to our hello, and says whether the socket was silent instead.
    pub(crate) fn await_hello(&mut self, peer: Peer) -> bool {
        let Some(link) = self.links.get(peer) else { return false };
        match Hello::receive(link.socket.as_fd()) {
            Heard::Nothing => return true,
            Heard::Hello(hello, memory) => match map(&hello, memory) {
                Ok(theirs) => self.attach(peer, &hello, theirs),
                Err(error) => self.fail(peer, blame(peer, error.kind(), error)),
            },
            // Knocks or a hang-up: its hello, if any, is on a socket that it dialled.
            Heard::Noise => self.admit_callers(),
        }
        false
    }

    /// Listens to the silent callers again, then to new ones.
    pub(crate) fn admit_callers(&mut self) {
        for socket in mem::take(&mut self.callers) {
            self.switchboard.unwatch(&socket);
            self.screen(socket);
        }
        self.callers_waiting = true;
        for _ in 0..BACKLOG {
            match self.switchboard.accept() {
                Ok(Some(socket)) if switchboard::is_same_user(&socket) => self.screen(socket),
                Ok(Some(_)) => self.counters.strangers += 1,
                Ok(None) => return self.callers_waiting = false,
                Err(_) => return,
            }
        }
    }

    /// Stops listening. Each caller either has its hello judged or fails to send it.
    pub(crate) fn admit_last_callers(&mut self) {
        self.switchboard.stop_listening();
        self.admit_callers();
        self.callers.iter().for_each(switchboard::stop_receiving);
        self.admit_callers();
    }

    fn screen(&mut self, socket: OwnedFd) {
        let heard = Hello::receive(socket.as_fd());
        if !matches!(heard, Heard::Nothing) {
            return self.judge(socket, heard);
        }
        if self.switchboard.watch(&socket, Line::Callers).is_err() {
            return self.counters.strangers += 1;
        }
        self.callers.push_back(socket);
        if self.callers.len().saturating_sub(SILENT_CALLERS) > self.identity.peers as usize
            && let Some(oldest) = self.callers.pop_front()
        {
            self.switchboard.unwatch(&oldest);
            let last_word = Hello::receive(oldest.as_fd());
            self.judge(oldest, last_word);
        }
    }

    fn judge(&mut self, socket: OwnedFd, heard: Heard) {
        match heard {
            Heard::Hello(hello, memory) if self.is_welcome(&hello) => {
                let peer = Peer(hello.from);
                if let Err(error) = self.welcome(peer, socket, hello, memory) {
                    self.turn_away(peer, &error);
                }
            }
            _ => {
                self.counters.strangers += 1;
                self.switchboard.hang_up(&socket);
            }
        }
    }

    fn is_welcome(&self, hello: &Hello) -> bool {
        let peer = Peer(hello.from);
        let is_dialling = |index: usize| matches!(self.attempts[index].route, Route::Dial(..));
        Secret(hello.secret) == Secret(self.address.secret)
            && hello.to == self.identity.me.0
            && self.identity.admits(peer)
            && !self.is_over(peer)
            && self.links.get(peer).is_none_or(|link| link.theirs.is_none())
            && self.attempt(peer).is_none_or(is_dialling)
    }

    fn welcome(
        &mut self,
        peer: Peer,
        socket: OwnedFd,
        hello: Hello,
        memory: Vec<OwnedFd>,
    ) -> Result<()> {
        let theirs = map(&hello, memory)?;
        if let Some(link) = self.links.get_mut(peer) {
            self.switchboard.watch(&socket, Line::Crossed(peer))?;
            link.crossed = Some(socket);
            self.attach(peer, &hello, theirs);
            return Ok(());
        }
        self.attempts.retain(|attempt| attempt.peer != peer);
        let attempt = self.prepare(peer, Route::Reply(socket, hello, theirs))?;
        self.pursue(attempt)
    }

    fn notify_connected(&mut self, peer: Peer, capacity: usize) {
        self.notify(Notice::Connected(peer, limits(capacity, self.tuner, self.rma.is_on())));
    }

    /// Reports a caller that we could not serve. It counts itself as connected, so we do too.
    fn turn_away(&mut self, peer: Peer, error: &Error) {
        if self.links.get(peer).is_none() {
            self.notify_connected(peer, self.config.capacity(0));
        }
        self.fail(peer, blame(peer, error.kind(), error));
    }
}

/// Maps the memory that came with a hello. The mappings need no descriptors.
fn map(hello: &Hello, memory: Vec<OwnedFd>) -> Result<Theirs> {
    let [segment, doorbell] = <[OwnedFd; 2]>::try_from(memory)
        .map_err(|_| Error::os("receiving its memory", Errno::MFILE))?;
    Ok(Theirs {
        segment: Segment::adopt(segment.as_fd(), hello.capacity as usize)?,
        doorbell: Doorbell::adopt(doorbell.as_fd())?,
    })
}
