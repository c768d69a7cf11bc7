//! Receiving hellos, and deciding which connection each belongs to.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use btl::{Error, Peer, Result, Secret};
use rustix::io::Errno;

use crate::connect::Attempt;
use crate::doorbell::Doorbell;
use crate::endpoint::SmBtl;
use crate::hello::{Heard, Hello};
use crate::life::Ended;
use crate::link::{Phase, Theirs, blame};
use crate::process;
use crate::segment::Segment;
use crate::sockets::{self, Source};
use crate::status::{Refusal, Status};

/// The most callers that may be silent at once. One more pushes out the oldest, which calls again
/// if it is a peer.
const SILENT_CALLERS: usize = 8;

/// The most callers taken in one go: the kernel's default limit on a backlog.
const BACKLOG: usize = 4096;

/// What a hello is to this endpoint.
enum Verdict {
    /// The peer's half of a connection that we asked for.
    Answer,
    /// The start of a connection.
    Call,
    Refuse(Refusal),
}

impl SmBtl {
    /// Listens to the silent callers again, then to new ones. It makes no link: a new peer joins
    /// the attempts.
    pub(crate) fn accept_callers(&mut self) {
        self.callers_waiting = false;
        for socket in mem::take(&mut self.callers) {
            self.sockets.unwatch(&socket);
            self.read_hello(socket);
        }
        let is_drained = (0..BACKLOG).any(|_| self.callers_waiting || !self.accept_caller());
        self.callers_waiting |= !is_drained;
        let _ = self.sockets.restore_spares();
    }

    /// Says whether there may be more.
    fn accept_caller(&mut self) -> bool {
        match self.sockets.accept() {
            Ok(Some(socket)) if process::is_same_user(&socket) => self.read_hello(socket),
            Ok(Some(_)) => self.counters.strangers += 1,
            Ok(None) => return false,
            Err(_) => self.callers_waiting = true,
        }
        if self.callers.len() > SILENT_CALLERS
            && let Some(oldest) = self.callers.pop_front()
        {
            // Its hello is either here by now, or will fail to be sent.
            sockets::stop_receiving(&oldest);
            self.sockets.unwatch(&oldest);
            self.read_hello(oldest);
        }
        true
    }

    /// Stops listening. Each caller either has its hello judged or fails to send it.
    pub(crate) fn accept_last_callers(&mut self) {
        self.sockets.stop_listening();
        self.accept_callers();
        self.callers.iter().for_each(sockets::stop_receiving);
        self.accept_callers();
    }

    fn read_hello(&mut self, socket: OwnedFd) {
        let mut heard = Hello::receive(socket.as_fd());
        while matches!(heard, Heard::NoDescriptors) && self.sockets.release_spare() {
            heard = Hello::receive(socket.as_fd());
        }
        match heard {
            Heard::Hello(hello, memory) => self.take_hello(socket, &hello, memory),
            Heard::Nothing | Heard::NoDescriptors => {
                let is_watched = self.sockets.watch(&socket, Source::Callers).is_ok();
                self.callers_waiting |= !is_watched || matches!(heard, Heard::NoDescriptors);
                self.callers.push_back(socket);
            }
            Heard::Noise => {
                self.counters.strangers += 1;
                self.sockets.hang_up(&socket);
            }
        }
    }

    fn take_hello(&mut self, socket: OwnedFd, hello: &Hello, memory: Vec<OwnedFd>) {
        let peer = Peer(hello.from);
        let verdict = self.judge(hello);
        if let Verdict::Refuse(refusal) = verdict {
            self.counters.strangers += u64::from(refusal == Refusal::Rejected);
            return self.refuse(hello, &memory, refusal);
        }
        let theirs = map(hello, &memory);
        if theirs.is_err() {
            self.refuse(hello, &memory, Refusal::Rejected);
        }
        drop(memory);
        match (verdict, theirs) {
            (Verdict::Answer, Ok(theirs)) => {
                // Both sides keep the socket of the reply, or else of the lower number's call.
                if hello.is_reply != 0 || peer < self.identity.me {
                    self.keep_socket(peer, socket);
                }
                self.attach(peer, hello, theirs);
            }
            (Verdict::Answer, Err(error)) => self.fail(peer, blame(peer, error.kind(), error)),
            (_, theirs) => self.queue_reply(hello, theirs),
        }
    }

    fn judge(&mut self, hello: &Hello) -> Verdict {
        let (peer, life) = (Peer(hello.from), hello.life);
        let link = self.links.get(peer).filter(|link| link.life == life);
        let secret = match hello.is_reply {
            0 => Some(self.address.secret),
            _ => link.map(|link| link.secret),
        };
        let is_genuine = secret.is_some_and(|secret| Secret(secret) == Secret(hello.secret))
            && hello.to == self.identity.me.0
            && self.identity.admits(peer);
        let is_queued = |it: &Attempt| it.life == life && it.peer == peer && it.caller.is_some();
        match link {
            _ if !is_genuine => Verdict::Refuse(Refusal::Rejected),
            Some(link) if link.theirs.is_none() && link.phase != Phase::Cut => Verdict::Answer,
            None if self.has_ended(peer, life) => {
                self.ended.insert(peer, Ended::Known(life));
                Verdict::Refuse(Refusal::Rejected)
            }
            None if !self.attempts.iter().any(is_queued) => {
                self.closed.map_or(Verdict::Call, Verdict::Refuse)
            }
            _ => Verdict::Refuse(Refusal::Rejected),
        }
    }

    /// The caller may have closed its socket long ago, so it is told in the ring that it sent.
    fn refuse(&mut self, hello: &Hello, memory: &[OwnedFd], refusal: Refusal) {
        if let Some(segment) = memory.first() {
            Status::refuse_unmapped(segment.as_fd(), refusal);
            self.waker.wake(hello.life);
        }
    }

    /// Puts a caller behind any earlier ones with its number. A call of ours that has not gone out
    /// yet gives way to it.
    fn queue_reply(&mut self, hello: &Hello, theirs: Result<Theirs>) {
        let (peer, life, secret) = (Peer(hello.from), hello.life, hello.secret);
        let is_our_call = |it: &mut Attempt| it.peer == peer && it.caller.is_none();
        let is_requested = self.attempts.extract_if(.., is_our_call).count() > 0;
        let caller = Some((*hello, theirs));
        self.attempts.push(Attempt { peer, life, secret, is_requested, caller });
        self.pace.look_soon();
    }
}

/// Maps the memory that came with a hello. The mappings need no descriptors.
fn map(hello: &Hello, memory: &[OwnedFd]) -> Result<Theirs> {
    let [segment, doorbell] = memory else {
        return Err(Error::os("receiving its memory", Errno::MFILE));
    };
    Ok(Theirs {
        segment: Segment::adopt(segment.as_fd(), hello.capacity as usize)?,
        doorbell: Doorbell::adopt(doorbell.as_fd())?,
    })
}
