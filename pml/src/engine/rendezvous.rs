//! The handshake for long, synchronous and device messages.
//!
//! ```text
//! sender                      receiver
//! OFFER (grants to read)  ->  match, get
//!                         <-  FIN                       or, if it cannot get:
//!                         <-  PULL (grants to write)
//! put, then PUT           ->                            or, if it cannot put:
//! DATA, DATA, ...         ->
//! ```
//!
//! Each side may decline each zero-copy step, for any reason. The last line always works.

use std::mem;

use btl::{Access, Declined, Note, SendError};
use bytemuck::bytes_of;

use super::kept::{Kept, Offered};
use super::op::{Id, Op, Ops, Stage};
use super::outbox::Out;
use super::receive::trace_arrival;
use super::transfer::Ending;
use super::wire::{self, BROKEN, Data, Fin, Label, Offer, Pull, cost, violation};
use super::{Engine, State};
use crate::buffer::Place;
use crate::settings::Rendezvous;
use crate::{Error, Rank};

/// This many sends of a run go eagerly, so that a pair pays for no handshake.
const BULK_RUN: u8 = 2;

impl Ops {
    /// The operation that `rank` names in a packet, if it is with `rank` and at `stage`.
    fn expecting(&mut self, id: Id, rank: Rank, stage: Stage) -> Option<&mut Op> {
        self.live(id).filter(|op| op.stage == stage && op.key.rank == rank.0)
    }
}

/// The sender's side.
impl Engine {
    fn may(&self, access: Access) -> bool {
        matches!(
            (self.settings.rendezvous, access),
            (Rendezvous::Auto, _) | (Rendezvous::Get, Access::Get) | (Rendezvous::Put, Access::Put)
        )
    }

    /// Makes the new send `id` an offer, if it is one of a run of sends whose handshakes would
    /// overlap. Once the peer is connected, that depends only on which requests the caller holds.
    pub(super) fn offer_if_in_bulk(&mut self, rank: Rank, id: Id) {
        let (peer, op) = (&self.state.peers[rank], &self.state.ops[id]);
        let is_middling =
            (1..op.len).contains(&peer.limits.bulk_eager) && op.len <= peer.limits.eager;
        if !(is_middling && matches!(op.buf.place, Place::Host(_)) && self.may(Access::Get)) {
            return;
        }
        let State { peers, ops, counters, .. } = &mut self.state;
        let peer = &mut peers[rank];
        let follows = ops
            .live(mem::replace(&mut peer.last_bulk, id))
            .is_some_and(|last| last.extra.as_ref().is_none_or(|extra| !extra.unwatched));
        peer.bulk_run = if follows { peer.bulk_run.saturating_add(1) } else { 0 };
        if peer.bulk_run >= BULK_RUN {
            (ops[id].stage, ops[id].extra().in_bulk) = (Stage::Offering, true);
            counters.bulk_offers += 1;
        }
    }

    pub(super) fn send_offer(&mut self, rank: Rank, id: Id) -> Result<(), SendError> {
        let (peer, op) = (&self.state.peers[rank], &mut self.state.ops[id]);
        let long = op.len > peer.limits.eager || op.is_in_bulk();
        let zero_copy = match op.buf.place {
            Place::Host(_) => long,
            Place::Foreign(_) => true,
            _ => false,
        };
        // The offer may have been prepared already, and met a full transport.
        if (zero_copy || long) && op.extra().grants.is_none() {
            let affordable = cost(btl::Limits::MIN_MESSAGE) <= peer.credit;
            let len = op.len;
            self.add_rails(rank);
            let expose = zero_copy && affordable && self.may(Access::Get);
            let grants = if expose { self.expose(id, len, Access::Get) } else { Vec::new() };
            if expose && grants.is_empty() {
                self.state.give_up_bulk(rank, id);
            }
            self.state.ops[id].extra().grants = Some(grants);
        }

        let mut flags = if zero_copy && self.may(Access::Put) { Offer::CAN_PUT } else { 0 };
        let (peer, op) = (&mut self.state.peers[rank], &mut self.state.ops[id]);
        if let Some(extra) = &op.extra {
            flags |= if extra.stalled.is_some() { Offer::STALLED } else { 0 };
            flags |= if extra.buffered { Offer::BUFFERED } else { 0 };
        }
        let offer = Offer { label: Label::of(op.key), len: op.len as u64, send: id, flags };
        let grants =
            op.extra.as_ref().and_then(|extra| extra.grants.as_deref()).unwrap_or_default();
        self.transports.send(peer.primary, wire::OFFER, bytes_of(&offer), grants)?;
        // Nothing can have used the allowance since the check: this send heads the queue.
        peer.credit -= cost(grants.len());
        op.stage = Stage::Offered;
        self.state.counters.rendezvous_sends += 1;
        Ok(())
    }

    pub(super) fn on_fin(&mut self, rank: Rank, Fin { send, verdict }: Fin) -> btl::Result<()> {
        if self.state.ops.expecting(send, rank, Stage::Offered).is_none() {
            return Err(violation("a verdict on no offer"));
        }
        self.withdraw(send, Ending::Released);
        match verdict {
            Fin::RECEIVED => self.state.conclude(send),
            Fin::RETRACTED => self.state.fail(send, Error::Cancelled),
            _ => self.state.fail(send, Error::PeerClosed { rank }),
        }
        Ok(())
    }

    pub(super) fn on_pull(
        &mut self,
        rank: Rank,
        pull: Pull,
        note: Vec<u8>,
        grants: &[u8],
    ) -> btl::Result<()> {
        let (id, len) = (pull.send, wire::length(pull.len)?);
        let op = self.state.ops.expecting(id, rank, Stage::Offered);
        let Some(op) = op.filter(|op| (1..=op.len).contains(&len)) else {
            return Err(violation("a pull that fits no offer"));
        };
        op.stage = Stage::Putting;
        let extra = op.extra();
        (extra.remote, extra.wanted, extra.in_order) = (pull.receive, len, pull.in_order != 0);
        if pull.refused != 0 {
            self.state.give_up_bulk(rank, id);
        }
        self.withdraw(id, if pull.refused != 0 { Ending::Refused(note) } else { Ending::Released });
        if grants.is_empty() {
            self.state.stream(id);
        } else {
            self.start_transfers(id, grants, len, Access::Put);
        }
        Ok(())
    }

    /// Goes on with an operation whose gets or puts have all ended.
    pub(super) fn after_transfers(&mut self, id: Id) {
        let state = &mut self.state;
        let op = &mut state.ops[id];
        let (rank, stage) = (Rank(op.key.rank), op.stage);
        let (remote, refusal) = (op.extra().remote, op.extra().refusal.take());
        state.counters.declined_transfers += u64::from(refusal.is_some());
        match (stage, refusal) {
            (Stage::Getting, Some(refusal)) => self.pull(id, Some(&refusal)),
            (Stage::Putting, Some(_)) => state.stream(id),
            (Stage::Getting, None) => {
                state.counters.gets += 1;
                state.reply(rank, wire::FIN, Fin { send: remote, verdict: Fin::RECEIVED });
                state.conclude(id);
            }
            (Stage::Putting, None) => {
                state.counters.puts += 1;
                state.reply(rank, wire::PUT, remote);
                state.conclude(id);
            }
            // It has failed meanwhile, and was only waiting for these.
            _ => {}
        }
    }
}

/// The receiver's side.
impl Engine {
    pub(super) fn on_offer(&mut self, rank: Rank, head: Offer, grants: Vec<u8>) -> btl::Result<()> {
        let state = &mut self.state;
        let (key, len, send) = (head.label.from(rank), wire::length(head.len)?, head.send);
        trace_arrival(key, len);
        let cost = cost(grants.len());
        let is = |flag| head.flags & flag != 0;
        let offer =
            Offered { len, send, can_put: is(Offer::CAN_PUT), buffered: is(Offer::BUFFERED) };
        match state.posted.take(key)? {
            Some(index) => {
                let (id, arrival) = (state.ops.id(index), state.next_arrival());
                state.ops[id].matched(key, len, arrival);
                state.repay(rank, cost);
                self.accept(id, offer, &grants);
            }
            None if state.phase.is_open() => {
                state.charge(rank, cost)?;
                let entry = state.keep(key, Kept::offered(offer, grants))?;
                if is(Offer::STALLED) && !self.fetch(entry) {
                    self.state.pool.enlist(rank, self.state.arrivals, entry);
                }
            }
            None => state.reply(rank, wire::FIN, Fin { send, verdict: Fin::CLOSING }),
        }
        Ok(())
    }

    /// Starts on an offer that the receive `id` has matched.
    pub(super) fn accept(&mut self, id: Id, offer: Offered, grants: &[u8]) {
        let op = &mut self.state.ops[id];
        // A private copy needs all of the message, and needs it to pass through `deliver`.
        let copied = op.extra.as_ref().is_some_and(|extra| extra.copy.is_some());
        let (rank, len) = (Rank(op.key.rank), if copied { op.len } else { op.len.min(op.buf.len) });
        if let Some(error) = self.state.peers[rank].gone() {
            return self.state.fail(id, error.clone());
        }
        if len == 0 {
            self.state.reply(rank, wire::FIN, Fin { send: offer.send, verdict: Fin::RECEIVED });
            return self.state.conclude(id);
        }
        op.stage = Stage::Getting;
        let zero_copy = !copied && !matches!(op.buf.place, Place::Unpack { .. });
        let in_order = matches!(op.buf.place, Place::Unpack { in_order: true, .. });
        let extra = op.extra();
        (extra.remote, extra.wanted, extra.in_order) = (offer.send, len, in_order);
        extra.can_put = zero_copy && offer.can_put;
        if zero_copy && !grants.is_empty() && self.may(Access::Get) {
            self.start_transfers(id, grants, len, Access::Get);
        } else {
            self.pull(id, None);
        }
    }

    fn pull(&mut self, id: Id, refusal: Option<&Declined>) {
        let op = &mut self.state.ops[id];
        op.stage = Stage::Pulling;
        let (rank, extra) = (Rank(op.key.rank), op.extra());
        let note = refusal.map(Declined::note).filter(|note| note.len() <= Note::CAPACITY);
        let note = note.unwrap_or_default();
        let (len, can_put) = (extra.wanted, extra.can_put);
        let pull = Pull {
            send: extra.remote,
            receive: id,
            len: len as u64,
            in_order: extra.in_order.into(),
            refused: refusal.is_some().into(),
            note_len: note.len() as u32,
        };
        let expose = can_put && self.may(Access::Put);
        let grants = if expose { self.expose(id, len, Access::Put) } else { Vec::new() };
        self.state.enqueue(rank, Out::Reply(wire::PULL, [bytes_of(&pull), note, &grants].concat()));
    }
}

impl State {
    /// The send `id` cannot be got. If it was offered only for that, later ones will not be.
    fn give_up_bulk(&mut self, rank: Rank, id: Id) {
        if self.ops[id].is_in_bulk() {
            self.peers[rank].limits.bulk_eager = 0;
        }
    }

    /// Queues a send's pieces.
    fn stream(&mut self, id: Id) {
        let op = &mut self.ops[id];
        op.stage = Stage::Streaming;
        let rank = Rank(op.key.rank);
        if self.peers[rank].streams.try_reserve(1).is_err() {
            return self.starve(rank);
        }
        self.peers[rank].streams.push_back(id);
        self.counters.copies += 1;
        self.add_to_backlog(rank);
    }

    pub(super) fn on_data(&mut self, rank: Rank, head: Data, data: &[u8]) -> btl::Result<()> {
        let id = head.receive;
        // Pieces on other rails can follow the one that gave the message up.
        let Some(op) = self.ops.expecting(id, rank, Stage::Pulling) else { return Ok(()) };
        if head.offset == BROKEN {
            self.fail(id, Error::Aborted { rank });
            return Ok(());
        }
        let (offset, moved) = (wire::length(head.offset)?, op.moved);
        let extra = op.extra();
        let wanted = extra.wanted;
        let room = wanted.saturating_sub(offset).min(wanted - moved);
        if data.len() > room || (extra.in_order && offset != moved) {
            return Err(violation("a piece that was not asked for"));
        }
        op.moved += data.len();
        self.deliver(id, offset, data);
        if moved + data.len() == wanted {
            self.conclude(id);
        }
        Ok(())
    }

    pub(super) fn on_put(&mut self, rank: Rank, id: Id) -> btl::Result<()> {
        let op = self.ops.expecting(id, rank, Stage::Pulling);
        if op.is_none_or(|op| op.extra().exposed.is_empty()) {
            return Err(violation("word of a put that it had no key for"));
        }
        self.conclude(id);
        Ok(())
    }
}
