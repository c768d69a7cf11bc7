//! Sending hellos, and making links.
//!
//! Each side makes the ring that it will write, and leaves it with a hello at the other side's
//! listener: the caller first, and the other side in reply. A side is connected as soon as its own
//! hello is in the kernel, so it never waits for a peer that is computing, and it need not keep the
//! socket. When both call at once, each hello stands for the reply to the other.

use std::os::fd::{AsFd, OwnedFd};

use btl::{Error, ErrorKind, Peer, Result};
use rustix::io::Errno;

use crate::config::limits;
use crate::endpoint::{Notice, SmBtl};
use crate::hello::{self, Address, Hello, VERSION};
use crate::life::{Ended, Life};
use crate::link::{Link, Phase, Theirs, blame};
use crate::liveness::Monitor;
use crate::ring::{Reader, Writer};
use crate::rma::Transfers;
use crate::segment::Segment;
use crate::status::Refusal;
use crate::{process, sockets};

/// A hello of ours that has yet to be sent. It holds no descriptor.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub(crate) peer: Peer,
    pub(crate) life: Life,
    /// The secret of the side that was called.
    pub(crate) secret: [u8; 16],
    /// Whether the user has called `connect` for this endpoint.
    pub(crate) is_requested: bool,
    /// The hello that ours replies to, and the memory that came with it.
    pub(crate) caller: Option<(Hello, Result<Theirs>)>,
}

/// A ring that has not been handed to a peer yet.
#[derive(Debug)]
pub(crate) struct NewRing {
    writer: Writer,
    memory: OwnedFd,
}

/// What came of trying to send a hello.
enum Delivery {
    Sent(NewRing, OwnedFd),
    /// Nobody listens at that name, for this reason.
    Undeliverable(NewRing, &'static str),
    Deferred,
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
        let Address { life, secret, .. } = address;
        if self.closed.is_some() || self.has_ended(peer, life) {
            return Ok(());
        }
        // If that endpoint has called us, and perhaps cut us off since, it gets only a reply.
        self.accept_callers();
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.phase != Phase::Cut) {
            link.is_requested |= link.life == life;
        } else if let Some(attempt) = self.attempts.iter_mut().find(|it| it.peer == peer) {
            attempt.is_requested |= attempt.life == life;
            self.pursue_attempts();
        } else if address.version != VERSION {
            self.give_up(peer, "it runs another version");
        } else if address.host != self.address.host {
            self.give_up(peer, "it is on another host");
        } else if !self.has_ended(peer, life) {
            self.attempts.push(Attempt { peer, life, secret, is_requested: true, caller: None });
            let last = self.attempts.len() - 1;
            if self.is_vacant(peer) {
                self.pursue(last).inspect_err(|_| self.attempts.truncate(last))?;
            }
        }
        Ok(())
    }

    pub(crate) fn has_ended(&self, peer: Peer, life: Life) -> bool {
        self.ended.get(&peer).is_some_and(|ended| ended.is(life))
    }

    /// Whether any earlier connection with `peer` is over, and the user knows that.
    fn is_vacant(&self, peer: Peer) -> bool {
        let is_unreported = || self.notices.iter().any(|notice| notice.peer() == peer);
        self.links.get(peer).is_none() && !(self.ended.contains_key(&peer) && is_unreported())
    }

    /// Tries the first attempt for each peer.
    pub(crate) fn pursue_attempts(&mut self) {
        self.is_congested = self.is_congested && hello::is_congested(self.doorbell_memory.as_fd());
        let mut index = 0;
        while let Some(attempt) = self.attempts.get(index) {
            let peer = attempt.peer;
            if self.attempts[..index].iter().any(|earlier| earlier.peer == peer) {
                index += 1;
            } else if !self.is_vacant(peer) {
                if attempt.caller.is_some() {
                    self.supersede(peer);
                }
                index += 1;
            } else {
                match self.pursue(index) {
                    Ok(is_done) => index += usize::from(!is_done),
                    Err(error) => self.abandon(index, error),
                }
            }
        }
        if self.attempts.is_empty() {
            // A burst of callers may have made the list long.
            (self.attempts, self.unsent_ring, self.is_congested) = (Vec::new(), None, false);
        }
    }

    /// Tries to send a hello, and says whether its attempt has left the list.
    fn pursue(&mut self, index: usize) -> Result<bool> {
        let attempt = &self.attempts[index];
        let (peer, life, secret) = (attempt.peer, attempt.life, attempt.secret);
        if let Some((_, Err(error))) = &attempt.caller {
            return Err(error.clone());
        }
        let is_reply = attempt.caller.is_some();
        match self.send_hello(peer, life, secret, is_reply)? {
            Delivery::Sent(ring, socket) => self.establish(index, ring, Some(socket)),
            // The caller has gone already, but its messages are still to be delivered.
            Delivery::Undeliverable(ring, _) if is_reply => self.establish(index, ring, None),
            Delivery::Undeliverable(_, why) => {
                self.attempts.remove(index);
                self.give_up(peer, why);
            }
            Delivery::Deferred => {
                self.counters.connect_retries += 1;
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn send_hello(
        &mut self,
        peer: Peer,
        life: Life,
        secret: [u8; 16],
        is_reply: bool,
    ) -> Result<Delivery> {
        // Each try would leave an empty connection in the listener's backlog.
        if self.is_congested && !self.waker.is_closed(life) {
            return Ok(Delivery::Deferred);
        }
        let ring = self.unsent_ring.take().map_or_else(|| self.make_ring(), Ok)?;
        let hello = Hello {
            version: VERSION,
            from: self.identity.me.0,
            to: peer.0,
            capacity: ring.writer.segment().capacity() as u32,
            life: self.address.life,
            secret,
            is_reply: is_reply.into(),
            enrolled: self.inbox.enrolled.into(),
            cross_memory: self.rma.is_on().into(),
            beacon: self.rma.beacon(),
        };
        let sent = sockets::dial(life).and_then(|socket| {
            // Once its owner has gone, anyone may take a name.
            process::is_same_user(&socket).then_some(()).ok_or(Errno::ACCESS)?;
            hello.send(socket.as_fd(), [ring.memory.as_fd(), self.doorbell_memory.as_fd()])?;
            Ok(socket)
        });
        let why = match sent {
            Ok(socket) => return Ok(Delivery::Sent(ring, socket)),
            // The backlog is full, the listener did not wait, or too many descriptors are in transit.
            Err(error @ (Errno::AGAIN | Errno::PIPE | Errno::CONNRESET | Errno::TOOMANYREFS)) => {
                self.is_congested |= error == Errno::TOOMANYREFS;
                self.unsent_ring = Some(ring);
                return Ok(Delivery::Deferred);
            }
            Err(Errno::CONNREFUSED) => "it has ended, or is in another network namespace",
            Err(Errno::ACCESS | Errno::PERM) => {
                "it belongs to another user, or a security policy forbids it"
            }
            Err(error) => return Err(Error::os(format_args!("connecting to {peer}"), error)),
        };
        Ok(Delivery::Undeliverable(ring, why))
    }

    fn make_ring(&self) -> Result<NewRing> {
        let (segment, memory) = Segment::create(self.config.capacity(self.counters.rings_made))?;
        Ok(NewRing { writer: Writer::new(segment, self.tuner), memory })
    }

    fn give_up(&mut self, peer: Peer, why: &str) {
        self.report_unreachable(peer, blame(peer, ErrorKind::Unreachable, why));
    }

    fn report_unreachable(&mut self, peer: Peer, error: Error) {
        // If it called us before it went, that connection's events come instead.
        self.accept_callers();
        if self.attempts.iter().all(|attempt| attempt.peer != peer) {
            self.notify(Notice::Unreachable(peer, error));
        }
    }

    /// Reports an attempt that failed on this side.
    fn abandon(&mut self, index: usize, error: Error) {
        let attempt = self.attempts.remove(index);
        let peer = attempt.peer;
        if attempt.caller.is_none() {
            return self.report_unreachable(peer, error);
        }
        // The caller counts itself as connected, so we do too.
        self.notify_connected(peer, self.config.capacity(0));
        self.cancel(attempt, Refusal::Rejected);
        self.fail(peer, blame(peer, error.kind(), error));
    }

    /// Ends for good an attempt that has left the list, and tells its caller.
    pub(crate) fn cancel(&mut self, attempt: Attempt, refusal: Refusal) {
        self.ended.insert(attempt.peer, Ended::Known(attempt.life));
        if let Some((_, Ok(theirs))) = attempt.caller {
            theirs.segment.status().refuse(refusal);
            self.waker.wake(attempt.life);
        }
    }

    /// Turns an attempt into a link. With no `socket`, the peer did not get our ring.
    fn establish(&mut self, index: usize, ring: NewRing, socket: Option<OwnedFd>) {
        let Attempt { peer, life, secret, is_requested, caller } = self.attempts.remove(index);
        let NewRing { writer, memory } = ring;
        // The pidfd may need this descriptor's place.
        drop(memory);
        let ours = writer.segment().clone();
        self.counters.rings_made += 1;
        self.counters.small_rings += u64::from(ours.capacity() < self.config.ring_size);
        self.counters.restarts += u64::from(self.ended.contains_key(&peer));
        self.notify_connected(peer, ours.capacity());
        self.writers.get_or_insert_with(peer, || writer);
        self.links.get_or_insert_with(peer, || Link {
            phase: Phase::Up,
            life,
            secret,
            is_requested,
            monitor: Monitor::default(),
            ours,
            theirs: None,
            gone: false,
            refused: None,
            transfers: Transfers::new(socket.as_ref().and_then(process::pid), self.tuner.reserves),
        });
        self.handshaking.insert(peer);
        if let Some((hello, Ok(theirs))) = caller {
            if socket.is_none() {
                // It may be alive, but beyond our reach.
                theirs.segment.status().refuse(Refusal::Rejected);
            }
            self.attach(peer, &hello, theirs);
        }
        match socket {
            Some(socket) => self.start_monitoring(peer, socket),
            None => self.note_gone(peer),
        }
    }

    /// Gives a link the memory that came with its peer's hello.
    pub(crate) fn attach(&mut self, peer: Peer, hello: &Hello, theirs: Theirs) {
        let Some(link) = self.links.get_mut(peer) else { return };
        self.inbox.add(peer, Reader::new(theirs.segment.clone(), self.tuner), hello.enrolled != 0);
        link.transfers.meet(hello);
        link.theirs = Some(theirs);
        link.ours.status().note_doorbell();
        self.check_status(peer);
    }

    fn notify_connected(&mut self, peer: Peer, capacity: usize) {
        self.notify(Notice::Connected(peer, limits(capacity, self.tuner, self.rma.is_on())));
    }
}
