//! The protocol's public interface.

use std::collections::{HashMap, TryReserveError, VecDeque};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::task::Poll;
use std::time::Duration;
use std::{fmt, mem};

use btl::{Error, ErrorKind, Event, Identity, Kind, Peer, PeerMap, Result, Secret, SendError};

use super::config::{Config, MAX_MESSAGE, Medium};
use super::connection::{Connection, Local, State};
use super::counters::Counters;
use super::handshake::Handshake;
use super::input::MOST_RESETS;
use super::prefetch::Prefetcher;
use super::schedule::{Queues, Schedule};
use super::sender::SenderQueues;
use super::wire::{HEADER, Header};
use super::{NEVER, Nanos, nanos};
use crate::reassembly::{Buffers, Message};

/// A dead peer's port is tried within two of these, and again after each further one.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// The most connections that one call of `expire` checks.
const HEALTH_CHECKS_AT_ONCE: usize = 64;

/// Datagrams that [`Endpoint::transmit`] has written, back to back.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transmit<A> {
    /// Where they all go.
    pub to: A,
    /// Their total length.
    pub len: usize,
    /// The length of each but the last, which may be shorter.
    pub stride: usize,
}

/// An event that borrows nothing from the endpoint.
#[derive(Debug)]
pub(crate) enum Delivery {
    Message(Peer, Message),
    Notice(Event<'static>),
}

impl Delivery {
    /// The event, with a message's buffer parked in `lent`.
    #[inline]
    pub(crate) fn lend(self, lent: &mut Option<Message>) -> Event<'_> {
        match self {
            Self::Notice(event) => event,
            Self::Message(peer, message) => {
                let message = lent.insert(message);
                Event::Message { peer, kind: message.kind(), data: message.data() }
            }
        }
    }
}

/// Reliable, ordered messages to and from any number of peers, whose addresses are `A`s.
///
/// Events and connections behave as [`btl::Btl`] describes. The caller's loop is:
///
/// 1. Pass what has arrived to [`receive`](Self::receive).
/// 2. Call [`expire`](Self::expire), by the [`deadline`](Self::deadline) at the latest.
/// 3. Take events from [`poll`](Self::poll), and [`send`](Self::send).
/// 4. Carry what [`transmit`](Self::transmit) writes.
///
/// `now` is the time since any fixed moment, and must not go back.
#[derive(Debug)]
pub struct Endpoint<A> {
    pub(super) local: Local,
    pub(super) connections: PeerMap<Connection<A>>,
    /// Peers that are done with, and the reason if there never was a connection.
    pub(super) past: HashMap<Peer, Option<Error>, BuildHasherDefault<DefaultHasher>>,
    pub(super) schedule: Schedule,
    /// Events that need not wait for any message.
    pub(super) notices: VecDeque<(Peer, Event<'static>)>,
    pub(super) resets: VecDeque<(A, Header)>,
    pub(super) closing: bool,
    lent: Option<Message>,
}

impl<A: Clone + fmt::Display> Endpoint<A> {
    /// An endpoint that lets in whoever knows `secret`, which must be fresh and random.
    pub fn new(identity: Identity, secret: Secret, medium: Medium, config: Config) -> Result<Self> {
        config.check()?;
        medium.check()?;
        let local = Local {
            identity,
            secret,
            medium,
            config,
            health_check_interval: HEALTH_CHECK_INTERVAL
                .min(config.timeout.min(config.connect_timeout) / 8),
            outgoing: Buffers::new(MAX_MESSAGE as u32)?,
            incoming: Buffers::new(MAX_MESSAGE as u32)?,
            prefetcher: Prefetcher::default(),
            counters: Counters::default(),
        };
        Ok(Self {
            local,
            connections: PeerMap::default(),
            past: HashMap::default(),
            schedule: Schedule::new(),
            notices: VecDeque::new(),
            resets: VecDeque::with_capacity(MOST_RESETS),
            closing: false,
            lent: None,
        })
    }

    /// Starts connecting to the endpoint at `address` that was made with `secret`.
    pub fn connect(&mut self, now: Duration, peer: Peer, address: A, secret: Secret) -> Result<()> {
        let Identity { me, peers, .. } = self.local.identity;
        if !self.local.identity.admits(peer) {
            let message = format!("{me} of {peers} cannot connect to {peer}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if let Some(connection) = self.connections.get_mut(peer) {
            if let State::Greeting(handshake) = &mut connection.state {
                handshake.wanted = true;
            }
        } else if let Some(reason) = self.past.get(&peer) {
            if let Some(error) = reason.clone() {
                self.reserve().map_err(|_| self.no_memory(peer))?;
                self.notices.push_back((peer, Event::Unreachable { peer, error }));
            }
        } else if self.closing {
            return Err(Error::new(ErrorKind::Invalid, "the endpoint is closing"));
        } else {
            self.begin(nanos(now), peer, address, secret, true)
                .map_err(|_| self.no_memory(peer))?;
        }
        Ok(())
    }

    fn no_memory(&mut self, peer: Peer) -> Error {
        self.count_shortage();
        Error::new(ErrorKind::Exhausted, format!("there is no memory for a connection to {peer}"))
    }

    /// Counts something that was turned down or put off because memory ran out.
    #[cold]
    pub(crate) fn count_shortage(&mut self) {
        self.local.counters.out_of_memory += 1;
    }

    /// Reserves what the existing connections and one more may need later, when an allocation could
    /// not be refused: their entries in the schedule, one notice each, and an entry in `past`.
    fn reserve(&mut self) -> Result<(), TryReserveError> {
        // One that is over stays ready until it is removed.
        let most = self.local.counters.connections as usize + self.schedule.ready.len() + 1;
        self.past.try_reserve(most)?;
        self.notices.try_reserve(most)?;
        self.schedule.reserve(most)
    }

    pub(super) fn begin(
        &mut self,
        now: Nanos,
        peer: Peer,
        to: A,
        secret: Secret,
        wanted: bool,
    ) -> Result<(), TryReserveError> {
        self.reserve()?;
        let handshake = Handshake::new(now, wanted, SenderQueues::reserve()?, &self.local.medium);
        let make = || Connection::new(peer, to, secret, handshake, &self.local);
        let connection = self.connections.try_get_or_insert_with(peer, make)?;
        self.local.counters.connections += 1;
        self.schedule.plan_health_check(connection, now, nanos(self.local.health_check_interval));
        self.schedule.reschedule(connection);
        Ok(())
    }

    /// Removes a connection and recycles its messages. Dropping them would allocate.
    pub(super) fn remove(&mut self, peer: Peer) {
        if let Some(connection) = self.connections.remove(peer) {
            connection.receiver.discard(&mut self.local.incoming);
            connection.state.discard(&mut self.local);
        }
    }

    /// Says where the body of the message just accepted lay, in case the next lies behind it.
    #[inline]
    pub(crate) fn note_source(&mut self, body: &[u8]) {
        self.local.prefetcher.note(body);
    }

    /// Accepts a message of `len` bytes, which `fill` writes.
    ///
    /// One that closely follows another to the same peer waits up to 50 µs to be coalesced with
    /// more, unless [`flush`](Self::flush) is called.
    #[inline]
    pub fn send(
        &mut self,
        now: Duration,
        peer: Peer,
        kind: Kind,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let connection = self.connections.get_mut(peer).filter(|_| !self.closing);
        let connection = connection.ok_or(SendError::NotConnected)?;
        let sender = connection.sender().ok_or(SendError::NotConnected)?;
        if len > MAX_MESSAGE {
            return Err(SendError::TooLong);
        }
        let Local { outgoing, counters, .. } = &mut self.local;
        let has_room = sender.has_room(len);
        let Some(mut message) = has_room.then(|| sender.allocate(outgoing, kind, len)).flatten()
        else {
            *if has_room { &mut counters.out_of_memory } else { &mut counters.busy } += 1;
            sender.refuse(nanos(now), len);
            self.schedule.reschedule(connection);
            return Err(SendError::Busy);
        };
        fill(message.data_mut());
        sender.accept(nanos(now), message);
        counters.sends += 1;
        counters.bytes_sent += len as u64;
        self.schedule.enter(connection, Queues::BURSTING);
        self.schedule.reschedule(connection);
        Ok(())
    }

    /// Releases every message that waits to be coalesced. The next one to each peer will not wait
    /// either.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(peer) = self.schedule.bursting.pop() {
            let Some(connection) = self.connections.get_mut(peer) else { continue };
            connection.queues -= Queues::BURSTING;
            if let Some(sender) = connection.sender() {
                sender.flush();
                self.schedule.reschedule(connection);
            }
        }
    }

    /// Whether [`transmit`](Self::transmit) may have something to write.
    #[inline]
    pub fn has_output(&self) -> bool {
        !(self.schedule.urgent.is_empty()
            && self.schedule.bulk.is_empty()
            && self.resets.is_empty())
    }

    /// Writes datagrams for one peer into `buffer`. Acknowledgements and short messages come
    /// first; peers with more to send take turns.
    ///
    /// # Panics
    ///
    /// If `buffer` is shorter than [`Medium::max_datagram`].
    pub fn transmit(&mut self, now: Duration, buffer: &mut [u8]) -> Option<Transmit<A>> {
        assert!(buffer.len() >= self.local.medium.max_datagram, "no room for a datagram");
        let now = nanos(now);
        loop {
            let (peer, queue) = if let Some(peer) = self.schedule.urgent.pop_front() {
                (peer, Queues::URGENT)
            } else if let Some((to, reset)) = self.resets.pop_front() {
                reset.seal(&mut buffer[..HEADER]);
                self.local.counters.datagrams_sent += 1;
                return Some(Transmit { to, len: HEADER, stride: HEADER });
            } else {
                (self.schedule.bulk.pop_front()?, Queues::BULK)
            };
            let Some(connection) = self.connections.get_mut(peer) else { continue };
            connection.queues -= queue;
            let written = if queue == Queues::URGENT {
                connection.write_urgent(now, buffer, &mut self.local).map(|len| (len, len))
            } else {
                connection.write_batch(now, buffer, &mut self.local)
            };
            self.schedule.reschedule(connection);
            if let Some((len, stride)) = written {
                return Some(Transmit { to: connection.address.clone(), len, stride });
            }
        }
    }

    /// When [`expire`](Self::expire) is next due. Any other call may bring that forward.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        let deadline = self.schedule.deadline();
        (deadline != NEVER).then(|| Duration::from_nanos(deadline))
    }

    /// Runs the timers. Give it what has arrived first, or it will repair what was not lost.
    #[inline]
    pub fn expire(&mut self, now: Duration) {
        if nanos(now) >= self.schedule.deadline() {
            self.run_timers(nanos(now));
        }
    }

    fn run_timers(&mut self, now: Nanos) {
        self.schedule.expire(now, &mut self.connections);
        for _ in 0..HEALTH_CHECKS_AT_ONCE {
            let Some((at, peer)) = self.schedule.next_health_check(now) else { break };
            let connection = self.connections.get_mut(peer);
            let Some(connection) =
                connection.filter(|it| it.next_health_check == at && !it.is_over())
            else {
                continue;
            };
            match connection.check_health(&self.local) {
                Ok(()) => {
                    self.schedule.plan_health_check(
                        connection,
                        now,
                        nanos(self.local.health_check_interval),
                    );
                    self.schedule.reschedule(connection);
                }
                Err(cause) => self.end(peer, cause),
            }
        }
    }

    /// The next event. Peers take turns.
    pub fn poll(&mut self) -> Option<Event<'_>> {
        if let Some(message) = self.lent.take() {
            self.recycle(message);
        }
        Some(self.next_delivery()?.lend(&mut self.lent))
    }

    #[inline]
    pub(crate) fn recycle(&mut self, message: Message) {
        self.local.incoming.recycle(message);
    }

    /// Whether [`poll`](Self::poll) may have an event.
    #[inline]
    pub fn has_event(&self) -> bool {
        !(self.notices.is_empty() && self.schedule.ready.is_empty())
    }

    #[inline]
    pub(crate) fn next_delivery(&mut self) -> Option<Delivery> {
        if let Some((_, event)) = self.notices.pop_front() {
            return Some(Delivery::Notice(event));
        }
        loop {
            let peer = self.schedule.ready.pop_front()?;
            let Some(connection) = self.connections.get_mut(peer) else { continue };
            connection.queues -= Queues::READY;
            if let Some(message) = connection.receiver.pop() {
                self.local.counters.receives += 1;
                self.local.counters.bytes_received += u64::from(message.len());
                self.schedule.reschedule(connection);
                return Some(Delivery::Message(peer, message));
            }
            if let State::Over(error) = &mut connection.state {
                let last = match error.take() {
                    Some(error) => Event::Failed { peer, error },
                    None => Event::Closed { peer },
                };
                self.remove(peer);
                self.past.insert(peer, None);
                // A peer's answer to our goodbye is not a failure, and needs no event.
                if !self.closing || matches!(last, Event::Closed { .. }) {
                    return Some(Delivery::Notice(last));
                }
            }
        }
    }

    /// Whether, since the last call, room has opened for a message that was turned down with
    /// [`SendError::Busy`], or a connection has ended.
    pub fn take_progress(&mut self) -> bool {
        mem::take(&mut self.schedule.made_progress)
    }

    /// What [`take_progress`](Self::take_progress) would answer.
    pub(crate) fn has_progress(&self) -> bool {
        self.schedule.made_progress
    }

    /// Cuts `peer` off for good. No more events name it.
    ///
    /// If memory has run out, a peer that has no connection yet may be left free to make one.
    pub fn disconnect(&mut self, peer: Peer) {
        if !self.local.identity.admits(peer) {
            return;
        }
        self.notices.retain(|(about, _)| *about != peer);
        if let Some(reason) = self.past.get_mut(&peer) {
            *reason = None;
        } else if self.connections.get(peer).is_some() || self.reserve().is_ok() {
            self.past.insert(peer, None);
        } else {
            self.count_shortage();
        }
        if let Some(connection) = self.connections.get(peer).filter(|it| !it.is_over()) {
            self.local.counters.connections -= 1;
            self.reset_connection(connection.address.clone(), peer, connection.token_in);
        }
        self.remove(peer);
    }

    /// Cuts off the peers whose connections are `chosen`.
    fn disconnect_if(&mut self, chosen: impl Fn(&Connection<A>) -> bool) {
        let end = self.connections.iter().last().map_or(0, |(peer, _)| peer.0 + 1);
        for peer in (0..end).map(Peer) {
            if self.connections.get(peer).is_some_and(&chosen) {
                self.disconnect(peer);
            }
        }
    }

    /// Cuts every peer off.
    pub(crate) fn abort(&mut self) {
        self.disconnect_if(|_| true);
    }

    /// Says goodbye to every peer. It is ready when each has all that was sent to it, or is gone.
    pub fn close(&mut self) -> Poll<()> {
        if !mem::replace(&mut self.closing, true) {
            for (_, connection) in self.connections.iter_mut() {
                if let Some(sender) = connection.sender() {
                    sender.close();
                }
                self.schedule.reschedule(connection);
            }
            // A peer that has been heard may think itself connected, and expect a goodbye.
            self.disconnect_if(|it| matches!(it.state, State::Greeting(_)) && it.heard == 0);
        }
        if self.is_idle() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Whether no connection is under way or up.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.local.counters.connections == 0
    }

    /// Whether anything has been sent since the last flush.
    #[inline]
    pub(crate) fn is_bursting(&self) -> bool {
        !self.schedule.bursting.is_empty()
    }

    /// The datagrams sent and received so far.
    pub(crate) fn datagrams(&self) -> u64 {
        self.local.counters.datagrams_sent + self.local.counters.datagrams_received
    }

    /// What the endpoint has done so far.
    pub fn counters(&self) -> Counters {
        let Local { outgoing, incoming, counters, .. } = &self.local;
        Counters {
            send_buffers: outgoing.in_use() as u64,
            reassembly_buffers: incoming.in_use() as u64,
            send_pool_bytes: outgoing.bytes() as u64,
            reassembly_pool_bytes: incoming.bytes() as u64,
            ..counters.clone()
        }
    }

    /// Describes each connection in a line.
    pub fn dump(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        self.connections.iter().try_for_each(|(_, connection)| writeln!(out, "{connection}"))
    }
}
