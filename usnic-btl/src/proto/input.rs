//! What an endpoint does with datagrams and error reports, and how connections open and end.

use std::time::Duration;
use std::{fmt, mem};

use btl::{Event, Limits, Peer, Secret};

use super::config::MAX_MESSAGE;
use super::connection::{Cause, State};
use super::counters::raise;
use super::endpoint::Endpoint;
use super::handshake::Handshake;
use super::sender::Sender;
use super::wire::{Fault, Flags, Greeting, HEADER, Header, Token, Type, VERSION};
use super::{Nanos, nanos};
use crate::reassembly::room_for_one;

/// Datagrams of no connection go unanswered while this many resets wait to be sent.
pub(super) const MOST_RESETS: usize = 64;

/// Why a datagram came back, or never left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bounce {
    /// Nothing listens at the address. This ends the connection.
    Refused,
    /// There is no route. This ends a first contact only, since routes come back.
    NoRoute,
    /// It is longer than the path allows.
    TooBig,
}

impl<A: Clone + fmt::Display> Endpoint<A> {
    /// Takes in one datagram, or several back to back. Whatever is wrong with one, it is only
    /// dropped and counted. Those behind a damaged one are lost with it.
    #[inline]
    pub fn receive(&mut self, now: Duration, from: &A, mut datagrams: &[u8]) {
        let now = nanos(now);
        loop {
            self.local.counters.datagrams_received += 1;
            let Some((header, body, others)) = Header::parse(datagrams) else {
                return self.count(Fault::Corrupt);
            };
            let outcome = match header.ty {
                Type::DATA | Type::ACK => self.on_traffic(now, from, &header, body),
                Type::HELLO | Type::WELCOME => self.on_greeting(now, from, &header, body),
                Type::RESET => self.on_reset(&header),
                _ => Err(Fault::Malformed),
            };
            if let Err(fault) = outcome {
                self.count(fault);
            }
            if others.is_empty() {
                return;
            }
            datagrams = others;
        }
    }

    #[cold]
    fn count(&mut self, fault: Fault) {
        let counters = &mut self.local.counters;
        *match fault {
            Fault::Corrupt => &mut counters.corrupt_datagrams,
            Fault::Malformed => &mut counters.malformed_datagrams,
            Fault::Foreign => &mut counters.foreign_datagrams,
            Fault::Duplicate => &mut counters.duplicates,
            Fault::OutOfWindow => &mut counters.out_of_window,
            Fault::NoMemory => &mut counters.out_of_memory,
        } += 1;
    }

    /// Reports that a datagram of ours, of which `quoted` is at least the first 44 bytes, did not
    /// get through. Pass on what arrived before the report first. Reports are optional: without
    /// them a dead peer is noticed by its silence.
    pub fn bounced(&mut self, quoted: &[u8], bounce: Bounce) {
        let Some((header, _)) = Header::parse_quoted(quoted) else { return };
        let peer = self.other_end(&header);
        let connection = self.connections.get_mut(peer);
        let Some(connection) = connection.filter(|it| it.token_out == header.token) else { return };
        let fatal = match bounce {
            Bounce::Refused => true,
            Bounce::NoRoute => connection.heard == 0,
            // Greetings are meant to find the limit.
            Bounce::TooBig => header.ty == Type::DATA,
        };
        connection.health.no_route |= bounce == Bounce::NoRoute;
        if fatal {
            self.end(peer, Cause::Bounced(bounce));
        }
    }

    #[inline]
    fn other_end(&self, header: &Header) -> Peer {
        Peer(header.peer_xor ^ self.local.identity.me.0)
    }

    #[inline]
    fn on_traffic(
        &mut self,
        now: Nanos,
        from: &A,
        header: &Header,
        body: &[u8],
    ) -> Result<(), Fault> {
        let peer = self.other_end(header);
        let connection = self.connections.get_mut(peer);
        let Some(connection) = connection.filter(|it| it.token_in == header.token && !it.is_over())
        else {
            return self.reject(from, header);
        };
        let (local, is_data) = (&mut self.local, header.ty == Type::DATA);
        match &mut connection.state {
            State::Open(sender) => {
                let bitmap = if is_data { &[] } else { body };
                sender.on_ack(now, header, bitmap, &mut local.outgoing, &mut local.counters)?;
            }
            State::Greeting(handshake) => handshake.peer_is_open = true,
            State::Over(_) => {}
        }
        (connection.health.silence, connection.health.no_route) = (None, false);

        let receiver = &mut connection.receiver;
        let outcome = if is_data {
            receiver.on_data(now, header, body, &mut local.incoming, &mut local.counters)
        } else {
            local.counters.acks_received += 1;
            Ok(())
        };
        if header.flags.contains(Flags::ACK_NOW) {
            receiver.ack_now();
        }
        if receiver.is_finished() {
            self.end(peer, Cause::Goodbye);
        } else {
            self.schedule.reschedule(connection);
        }
        outcome
    }

    #[cold]
    fn on_greeting(
        &mut self,
        now: Nanos,
        from: &A,
        header: &Header,
        body: &[u8],
    ) -> Result<(), Fault> {
        let greeting = Greeting::parse(body).ok_or(Fault::Malformed)?;
        let (peer, secret) = (self.other_end(header), Secret(greeting.from_secret));
        let known = self.connections.get(peer);
        let welcome = greeting.version == VERSION.into()
            && Secret(greeting.to_secret) == self.local.secret
            && greeting.to == self.local.identity.me.0
            && header.token == Token::new(secret, self.local.secret)
            && self.local.identity.admits(peer)
            && match known {
                Some(connection) => connection.secret == secret && !connection.is_over(),
                None => !self.closing && !self.past.contains_key(&peer),
            };
        if !welcome {
            return self.reject(from, header);
        }
        if !Handshake::is_sane(&greeting) {
            return Err(Fault::Malformed);
        }
        if known.is_none() {
            self.begin(now, peer, from.clone(), secret, false).map_err(|_| Fault::NoMemory)?;
        }

        let Some(connection) = self.connections.get_mut(peer) else { return Ok(()) };
        connection.heard = connection.heard.max(HEADER + body.len());
        connection.owes_welcome |= header.ty == Type::HELLO;
        connection.health.silence = None;
        if let State::Greeting(handshake) = &mut connection.state {
            handshake.on_greeting(&greeting);
            if let Some(path) = handshake.path(connection.heard, &self.local.medium) {
                let mut sender = Sender::new(path, mem::take(&mut handshake.sender_queues));
                if self.closing {
                    sender.close();
                }
                connection.state = State::Open(sender);
                let limits = path.limits(self.local.medium.speed);
                self.notices.push_back((peer, Event::Connected { peer, limits }));
                self.local.counters.narrowed_paths += u64::from(path.narrowed);
                raise(&mut self.local.counters.longest_datagram, path.datagram);
            }
        }
        self.schedule.reschedule(connection);
        Ok(())
    }

    #[cold]
    fn on_reset(&mut self, header: &Header) -> Result<(), Fault> {
        let peer = self.other_end(header);
        match self.connections.get(peer) {
            Some(connection) if connection.token_out == header.token => {
                self.end(peer, Cause::Reset)
            }
            // The peer answers the end of a connection once for each datagram that was under way.
            None if self.past.contains_key(&peer) => {}
            _ => return Err(Fault::Foreign),
        }
        Ok(())
    }

    /// Tells the sender of `header` that its connection is unknown here. The reset is never longer
    /// than the datagram that caused it, and reveals nothing that was not in that.
    #[cold]
    fn reject(&mut self, from: &A, header: &Header) -> Result<(), Fault> {
        if self.resets.len() < MOST_RESETS {
            let reset = Header::new(Type::RESET, header.peer_xor, header.token);
            self.resets.push_back((from.clone(), reset));
        }
        Err(Fault::Foreign)
    }

    /// If this is lost, the peer's next datagram causes another.
    pub(super) fn reset_connection(&mut self, to: A, peer: Peer, token_in: Token) {
        if !room_for_one(&mut self.resets) {
            return self.count_shortage();
        }
        let reset = Header::new(Type::RESET, peer.0 ^ self.local.identity.me.0, token_in);
        self.resets.push_back((to, reset));
    }

    /// Ends a connection. A reset also serves to acknowledge a goodbye.
    #[cold]
    pub(super) fn end(&mut self, peer: Peer, cause: Cause) {
        let Some(connection) = self.connections.get_mut(peer).filter(|it| !it.is_over()) else {
            return;
        };
        self.local.counters.connections -= 1;
        self.schedule.made_progress = true;
        let error = connection.explain(cause);
        let (address, token_in) = (connection.address.clone(), connection.token_in);
        let peer_knows = matches!(cause, Cause::Reset | Cause::Bounced(Bounce::Refused));
        let tell = connection.heard > 0 && !peer_knows;

        match &connection.state {
            State::Greeting(handshake) if !handshake.peer_is_open => {
                // Starting afresh is safe only if the peer cannot have got far.
                if handshake.is_mutual() {
                    self.past.insert(peer, Some(error.clone()));
                }
                if handshake.wanted {
                    self.notices.push_back((peer, Event::Unreachable { peer, error }));
                }
                self.remove(peer);
            }
            state => {
                if let State::Greeting(_) = state {
                    // The peer got ahead of us, and what it sent must still be delivered.
                    let limits = Limits::new(MAX_MESSAGE);
                    self.notices.push_back((peer, Event::Connected { peer, limits }));
                }
                let over = State::Over((cause != Cause::Goodbye).then_some(error));
                mem::replace(&mut connection.state, over).discard(&mut self.local);
                self.schedule.reschedule(connection);
            }
        }
        if tell {
            self.reset_connection(address, peer, token_in);
        }
    }
}
