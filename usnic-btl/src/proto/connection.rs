//! One peer: the handshake, then both halves of the stream, then the end.

use std::time::Duration;
use std::{fmt, mem};

use btl::{Error, ErrorKind, Identity, Peer, Secret};

use super::config::{Config, Medium};
use super::counters::Counters;
use super::handshake::{Handshake, SMALL};
use super::input::Bounce;
use super::prefetch::Prefetcher;
use super::receiver::Receiver;
use super::schedule::Queues;
use super::sender::Sender;
use super::wire::{self, Count, Flags, Greeting, HEADER, Header, Token, Type, VERSION};
use super::{NEVER, Nanos};
use crate::reassembly::Buffers;

/// What all of an endpoint's connections share.
#[derive(Debug)]
pub(super) struct Local {
    pub(super) identity: Identity,
    pub(super) secret: Secret,
    pub(super) medium: Medium,
    pub(super) config: Config,
    /// How often each connection's health is looked at.
    pub(super) health_check_interval: Duration,
    pub(super) outgoing: Buffers,
    pub(super) incoming: Buffers,
    pub(super) prefetcher: Prefetcher,
    pub(super) counters: Counters,
}

#[derive(Debug)]
pub(super) enum State {
    Greeting(Handshake),
    Open(Sender),
    /// Ended, by the peer's goodbye or by this error, with messages or the last event to poll.
    Over(Option<Error>),
}

impl State {
    /// Recycles the messages to send. Dropping them would allocate.
    pub(super) fn discard(self, local: &mut Local) {
        if let Self::Open(sender) = self {
            sender.discard(&mut local.outgoing);
        }
    }
}

/// Why a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Goodbye,
    Reset,
    Bounced(Bounce),
    Silent(Duration),
    Stalled(Duration),
    TooNarrow,
}

/// Signs of life, looked at once in each health check.
#[derive(Debug, Default)]
pub(super) struct Health {
    /// For how long the peer has been silent, or `None` if it spoke since the last check.
    pub(super) silence: Option<Duration>,
    /// The oldest unacknowledged datagram at the last check, and for how long it has been that.
    oldest: Option<Count>,
    stall: Duration,
    /// The carrier has reported that there is no route, and nothing has come since.
    pub(super) no_route: bool,
}

#[derive(Debug)]
pub(super) struct Connection<A> {
    pub(super) peer: Peer,
    pub(super) address: A,
    pub(super) secret: Secret,
    pub(super) token_in: Token,
    pub(super) token_out: Token,
    pub(super) state: State,
    pub(super) receiver: Receiver,
    /// The longest greeting that has come from the peer.
    pub(super) heard: usize,
    pub(super) owes_welcome: bool,
    /// The next acknowledgement asks for one in return.
    ping: bool,
    pub(super) health: Health,
    pub(super) queues: Queues,
    pub(super) next_health_check: Nanos,
}

impl<A> Connection<A> {
    pub(super) fn new(
        peer: Peer,
        address: A,
        secret: Secret,
        handshake: Handshake,
        local: &Local,
    ) -> Self {
        Self {
            peer,
            address,
            secret,
            token_in: Token::new(secret, local.secret),
            token_out: Token::new(local.secret, secret),
            state: State::Greeting(handshake),
            receiver: Receiver::new(local.config.window),
            heard: 0,
            owes_welcome: false,
            ping: false,
            health: Health::default(),
            queues: Queues::empty(),
            next_health_check: NEVER,
        }
    }

    #[inline]
    pub(super) fn sender(&mut self) -> Option<&mut Sender> {
        match &mut self.state {
            State::Open(sender) => Some(sender),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        matches!(self.state, State::Over(_))
    }

    #[inline]
    pub(super) fn has_event(&self) -> bool {
        match self.state {
            State::Greeting(_) => false,
            State::Open(_) => self.receiver.has_message(),
            State::Over(_) => true,
        }
    }

    /// Which of the queues for transmitting this connection belongs in.
    #[inline]
    pub(super) fn output(&self) -> Queues {
        let (urgent, bulk) = match &self.state {
            State::Greeting(handshake) => (handshake.has_hello(), false),
            State::Open(sender) if sender.is_ready() => {
                (sender.fits_one_datagram(), !sender.fits_one_datagram())
            }
            State::Open(_) => (false, false),
            State::Over(_) => return Queues::empty(),
        };
        let mut queues = Queues::empty();
        queues.set(Queues::URGENT, urgent || self.owes_welcome || self.receiver.owes_ack());
        queues.set(Queues::BULK, bulk);
        queues
    }

    #[inline]
    fn header(&self, ty: Type, local: &Local) -> Header {
        Header::new(ty, self.peer.0 ^ local.identity.me.0, self.token_out)
    }

    /// Writes one datagram that should not wait, and returns its length.
    #[inline]
    pub(super) fn write_urgent(
        &mut self,
        now: Nanos,
        buffer: &mut [u8],
        local: &mut Local,
    ) -> Option<usize> {
        if self.is_over() {
            return None;
        }
        if mem::take(&mut self.owes_welcome) {
            return Some(self.write_greeting(Type::WELCOME, &mut buffer[..SMALL], local));
        }
        match &mut self.state {
            State::Greeting(handshake) if handshake.has_hello() => {
                let len = handshake.next_hello()?;
                return Some(self.write_greeting(Type::HELLO, &mut buffer[..len], local));
            }
            State::Open(sender) if sender.is_ready() && sender.fits_one_datagram() => {
                let full = sender.path().datagram;
                if let Some((len, _)) = self.write_batch(now, &mut buffer[..full], local) {
                    return Some(len);
                }
            }
            _ => {}
        }
        self.receiver.owes_ack().then(|| self.write_ack(buffer, local))
    }

    fn write_greeting(&self, ty: Type, datagram: &mut [u8], local: &mut Local) -> usize {
        let greeting = Greeting {
            version: VERSION.into(),
            to: self.peer.0,
            to_secret: self.secret.0,
            from_secret: local.secret.0,
            heard: self.heard as u32,
            max_datagram: local.medium.max_datagram as u32,
            receive_buffer: local.medium.receive_buffer.try_into().unwrap_or(u32::MAX),
            window: local.config.window as u32,
        };
        greeting.write(&mut datagram[HEADER..]);
        self.header(ty, local).seal(datagram);
        local.counters.datagrams_sent += 1;
        datagram.len()
    }

    fn write_ack(&mut self, buffer: &mut [u8], local: &mut Local) -> usize {
        let mut header = self.header(Type::ACK, local);
        header.flags.set(Flags::ACK_NOW, mem::take(&mut self.ping));
        let len = HEADER + self.receiver.write_ack(&mut header, &mut buffer[HEADER..]);
        header.seal(&mut buffer[..len]);
        local.counters.acks_sent += 1;
        local.counters.datagrams_sent += 1;
        len
    }

    /// Writes data datagrams back to back, and returns their total length and that of a full one.
    #[inline]
    pub(super) fn write_batch(
        &mut self,
        now: Nanos,
        buffer: &mut [u8],
        local: &mut Local,
    ) -> Option<(usize, usize)> {
        let mut common = self.header(Type::DATA, local);
        let State::Open(sender) = &mut self.state else { return None };
        if !sender.is_ready() {
            return None;
        }
        let (full, batch) = (sender.path().datagram, sender.path().batch);
        let mut total = 0;
        for datagram in buffer.chunks_exact_mut(full).take(batch) {
            common.flags = Flags::empty();
            let body = &mut datagram[HEADER..];
            let Some(len) = sender.write(now, &mut common, body, &mut local.counters) else {
                break;
            };
            self.receiver.piggyback(&mut common);
            common.write(&mut datagram[..HEADER + len]);
            local.prefetcher.advance(full / 2);
            local.counters.datagrams_sent += 1;
            total += HEADER + len;
            if HEADER + len < full {
                break;
            }
        }
        // Summing each datagram at once would wait for the stores that have just written it.
        for datagram in buffer[..total].chunks_mut(full) {
            local.prefetcher.advance(full / 2);
            wire::write_checksum(datagram);
        }
        (total > 0).then_some((total, full))
    }

    #[inline]
    pub(super) fn deadline(&self) -> Nanos {
        match &self.state {
            State::Greeting(handshake) => handshake.deadline().min(self.receiver.deadline()),
            State::Open(sender) => sender.deadline().min(self.receiver.deadline()),
            State::Over(_) => NEVER,
        }
    }

    pub(super) fn expire(&mut self, now: Nanos) {
        self.receiver.expire(now);
        match &mut self.state {
            State::Greeting(handshake) => handshake.expire(now),
            State::Open(sender) => {
                if sender.expire(now) {
                    self.ping();
                }
            }
            State::Over(_) => {}
        }
    }

    fn ping(&mut self) {
        self.ping = true;
        self.receiver.ack_now();
    }

    /// Pings a silent peer, and gives up on one that has timed out.
    ///
    /// Time is counted in checks, so an endpoint that was stopped does not blame its peers.
    pub(super) fn check_health(&mut self, local: &Local) -> Result<(), Cause> {
        let Config { timeout, connect_timeout, .. } = local.config;
        let health = &mut self.health;
        let silence =
            health.silence.map_or(Duration::ZERO, |time| time + local.health_check_interval);
        health.silence = Some(silence);
        let patience = match &self.state {
            State::Greeting(handshake) if handshake.should_give_up() => {
                return Err(Cause::TooNarrow);
            }
            State::Greeting(handshake) if !handshake.is_mutual() => connect_timeout,
            _ => timeout,
        };
        if silence >= patience {
            return Err(Cause::Silent(patience));
        }
        if let State::Open(sender) = &self.state {
            let before = mem::replace(&mut health.oldest, sender.oldest());
            let stuck = before.is_some() && before == health.oldest;
            health.stall =
                if stuck { health.stall + local.health_check_interval } else { Duration::ZERO };
            if !silence.is_zero() {
                self.ping();
            } else if health.stall >= timeout {
                return Err(Cause::Stalled(timeout));
            }
        }
        Ok(())
    }
}

impl<A: fmt::Display> Connection<A> {
    /// Puts `cause` into words.
    pub(super) fn explain(&self, cause: Cause) -> Error {
        let (kind, cause) = match &self.state {
            // The peer may be the first to give up.
            State::Greeting(handshake) if handshake.is_too_narrow() => {
                (ErrorKind::Unreachable, Cause::TooNarrow)
            }
            State::Greeting(handshake) if !handshake.peer_is_open => {
                (ErrorKind::Unreachable, cause)
            }
            _ => (ErrorKind::Lost, cause),
        };
        let greeting = kind == ErrorKind::Unreachable;
        let what = match cause {
            Cause::Goodbye => "has closed".into(),
            Cause::Reset if greeting => "turned the connection down: it is closing, it has met an \
                                         earlier endpoint with this one's number, or the endpoint \
                                         at that address is not the one meant"
                .into(),
            Cause::Reset => "has cut the connection, exited or been restarted".into(),
            Cause::Bounced(Bounce::Refused) => {
                "is gone, or a firewall rejects it: nothing listens on its port".into()
            }
            Cause::Bounced(Bounce::NoRoute) => "cannot be reached: there is no route".into(),
            Cause::Bounced(Bounce::TooBig) => {
                "cannot be reached any more: the path's MTU has shrunk".into()
            }
            Cause::Silent(time) if self.health.no_route => {
                format!("has been silent for {time:?}, and there is no route to it")
            }
            Cause::Silent(time) if greeting && self.heard > 0 => {
                format!("was heard, but did not answer for {time:?}; check firewalls towards it")
            }
            Cause::Silent(time) if greeting => {
                format!("did not answer for {time:?}; check routes, and firewalls for UDP")
            }
            Cause::Silent(time) => format!("has been silent for {time:?}"),
            Cause::Stalled(time) => format!(
                "answers, but no data has reached it for {time:?}; the path's MTU may have shrunk"
            ),
            Cause::TooNarrow => format!(
                "answers small datagrams, but those of {} bytes are lost; check the path's MTU",
                Medium::MIN_DATAGRAM
            ),
        };
        Error::new(kind, format!("the peer at {} {what}", self.address))
    }
}

impl<A: fmt::Display> fmt::Display for Connection<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}: ", self.peer, self.address)?;
        match &self.state {
            State::Greeting(handshake) => {
                let (out, back) = (handshake.confirmed(), self.heard);
                write!(f, "greeting, with {out} B through outbound and {back} B inbound")?;
            }
            State::Open(sender) => write!(f, "open, {sender}")?,
            State::Over(_) => f.write_str("over")?,
        }
        write!(f, "; {}", self.receiver)
    }
}
