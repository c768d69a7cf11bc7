//! First contact, which finds out whether a path works and how long a datagram it carries.
//!
//! Both ends do the same, whoever began. Each sends rounds of a full-size and a small greeting,
//! and every greeting tells the longest one that has come the other way. If only small ones get
//! through, the rounds also try the lengths that common MTUs allow.

use btl::Limits;

use super::config::{Config, MAX_MESSAGE, Medium};
use super::sender::SenderQueues;
use super::wire::{CHUNK_HEADER, GREETING, Greeting, HEADER};
use super::{MILLISECOND, Nanos};

/// The length of a greeting with no padding.
pub(super) const SMALL: usize = HEADER + GREETING;

/// What UDP can carry at MTUs of 9000 and 1500 over IPv4 and IPv6, in tunnels, and at 1280.
const PROBE_LENGTHS: [usize; 8] = [8972, 8952, 1472, 1452, 1372, 1232, Medium::MIN_DATAGRAM, SMALL];

/// After this many answered rounds a length that never arrived is not just unlucky.
const ROUNDS_TO_NARROW: u32 = 8;
const ROUNDS_TO_GIVE_UP: u32 = 40;

/// What the handshake has learnt about sending to a peer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Path {
    /// The length of a full datagram.
    pub(super) datagram: usize,
    /// The most datagrams in a batch.
    pub(super) batch: usize,
    /// The peer's flow-control window and socket buffer, in bytes.
    pub(super) window: usize,
    pub(super) receive_buffer: usize,
    /// The path carries less than both of its ends could.
    pub(super) narrowed: bool,
}

impl Path {
    pub(super) fn limits(&self, speed: u32) -> Limits {
        /// The room left for the header that a caller puts before each piece.
        const HEAD: usize = 16;
        // A piece fills whole datagrams, and as many as one offloaded batch takes.
        let datagrams = (65_500 / self.datagram).clamp(1, Medium::MAX_SEGMENTS);
        let mut limits = Limits::new(MAX_MESSAGE);
        limits.fragment = datagrams * (self.datagram - HEADER - CHUNK_HEADER) - HEAD;
        limits.speed = speed;
        limits
    }
}

#[derive(Debug)]
pub(super) struct Handshake {
    /// This end's user has asked for the connection, and so is owed an event.
    pub(super) wanted: bool,
    /// The peer has sent what only an open connection sends.
    pub(super) peer_is_open: bool,
    /// For the sender, so that a handshake cannot fail at its end for want of memory.
    pub(super) sender_queues: SenderQueues,
    /// The longest datagram that both ends allow, as far as is known.
    full: usize,
    /// Of the peer's greetings, the one that confirms the longest of ours.
    terms: Option<Greeting>,
    /// The longest greeting that this round has yet to send.
    unsent: Option<usize>,
    next_round: Nanos,
    pause: Nanos,
    answered: bool,
    answered_rounds: u32,
}

impl Handshake {
    pub(super) fn new(
        now: Nanos,
        wanted: bool,
        sender_queues: SenderQueues,
        medium: &Medium,
    ) -> Self {
        let (full, pause) = (medium.max_datagram, 4 * MILLISECOND);
        Self {
            wanted,
            peer_is_open: false,
            sender_queues,
            full,
            terms: None,
            unsent: Some(full),
            next_round: now + pause,
            pause,
            answered: false,
            answered_rounds: 0,
        }
    }

    /// Whether `greeting` offers terms that an endpoint can have.
    pub(super) fn is_sane(greeting: &Greeting) -> bool {
        greeting.max_datagram as usize >= Medium::MIN_DATAGRAM
            && (Config::MIN_WINDOW..=Config::MAX_WINDOW).contains(&(greeting.window as usize))
    }

    /// The longest of our greetings that the peer has had.
    pub(super) fn confirmed(&self) -> usize {
        self.terms.map_or(0, |terms| terms.heard as usize)
    }

    /// Whether the peer may take the connection for made, or soon will.
    pub(super) fn is_mutual(&self) -> bool {
        self.confirmed() > 0 || self.peer_is_open
    }

    pub(super) fn on_greeting(&mut self, greeting: &Greeting) {
        if greeting.heard as usize >= self.confirmed() {
            self.terms = Some(*greeting);
        }
        self.answered |= greeting.heard > 0;
        if (greeting.max_datagram as usize) < self.full {
            self.full = greeting.max_datagram as usize;
            self.unsent = Some(self.full);
        }
    }

    /// The path, once it is known to work both ways. `heard` is the peer's longest greeting.
    pub(super) fn path(&self, heard: usize, medium: &Medium) -> Option<Path> {
        let (terms, datagram) = (self.terms?, self.confirmed().min(self.full));
        let narrowed = datagram < self.full;
        let settled = !narrowed || self.answered_rounds >= ROUNDS_TO_NARROW;
        (settled && datagram.min(heard) >= Medium::MIN_DATAGRAM).then(|| Path {
            datagram,
            batch: (medium.max_batch / datagram).min(Medium::MAX_SEGMENTS),
            window: terms.window as usize,
            receive_buffer: terms.receive_buffer as usize,
            narrowed,
        })
    }

    /// Whether it looks as if only small datagrams get through.
    pub(super) fn is_too_narrow(&self) -> bool {
        self.answered_rounds > ROUNDS_TO_NARROW
    }

    pub(super) fn should_give_up(&self) -> bool {
        self.answered_rounds >= ROUNDS_TO_GIVE_UP
    }

    pub(super) fn has_hello(&self) -> bool {
        self.unsent.is_some()
    }

    /// The length of the next greeting. The longest goes first, so that any answer can confirm it.
    pub(super) fn next_hello(&mut self) -> Option<usize> {
        let len = self.unsent?;
        let worth_trying =
            |rung: usize| rung == SMALL || self.answered_rounds > 0 && rung > self.confirmed();
        self.unsent = PROBE_LENGTHS.into_iter().find(|&rung| rung < len && worth_trying(rung));
        Some(len)
    }

    pub(super) fn deadline(&self) -> Nanos {
        self.next_round
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        if now < self.next_round {
            return;
        }
        if std::mem::take(&mut self.answered) {
            self.answered_rounds += 1;
            self.pause = 10 * MILLISECOND;
        } else {
            self.pause = (2 * self.pause).min(100 * MILLISECOND);
        }
        (self.unsent, self.next_round) = (Some(self.full), now + self.pause);
    }
}
