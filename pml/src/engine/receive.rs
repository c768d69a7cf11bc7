//! Posting receives, and matching what arrives unasked.

use std::slice;

use btl::copy;
use tracing::{Level, level_enabled};

use super::kept::{Kept, Loss, Offered};
use super::op::{Id, Stage};
use super::ticket::Ticket;
use super::wire::{self, BROKEN, First, INLINE, cost, violation};
use super::{Awaited, Engine, State, aside};
use crate::buffer::{Buf, Place};
use crate::matching::{Entry, Key};
use crate::{Error, Pattern, Rank, Result, Status};

/// A message that is arriving in pieces, unasked.
#[derive(Debug, Clone, Copy)]
pub(super) struct Inflow {
    pub(super) target: Target,
    len: usize,
    filled: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Receive(Id),
    Kept(Entry),
    Nowhere,
}

impl Engine {
    /// Starts a receive.
    ///
    /// # Safety
    ///
    /// `buf` stays writable until the ticket's operation is over. If that is awaited later, it also
    /// stays readable until the ticket has been redeemed.
    #[inline(always)]
    pub(crate) unsafe fn receive(
        &mut self,
        pattern: Pattern,
        buf: Buf,
        awaited: Awaited,
    ) -> Ticket {
        let buf = self.locate(buf);
        // SAFETY: as the caller promises.
        unsafe {
            match self.post_at_once(pattern, buf) {
                Some(id) => {
                    if awaited == Awaited::Later {
                        self.state.ops[id].returnable = true;
                    }
                    Ticket::in_flight(id)
                }
                None => self.match_or_post(aside(pattern), aside(buf), awaited),
            }
        }
    }

    /// Posts a receive, or gives it a few words that wait, if that is all there is to do.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    #[inline(always)]
    pub(crate) unsafe fn post_at_once(&mut self, pattern: Pattern, buf: Buf) -> Option<Id> {
        let (buf, state) = (self.on_host(buf)?, &mut self.state);
        let watched = match pattern.source() {
            Some(rank) => state.peers.get(rank)?.watched,
            None => {
                state.wildcards_used
                    && state.unreported.is_empty()
                    && !state.is_alone()
                    && state.phase.is_open()
            }
        };
        if !watched || level_enabled!(Level::DEBUG) {
            return None;
        }
        match (state.unexpected.len(), buf.place) {
            (0, _) => state.post(pattern, buf),
            (_, Place::Host(address)) => {
                let Pattern { key: Key { context, tag, rank }, shape } = pattern;
                let label = u64::from(tag) << 32 | u64::from(context);
                // SAFETY: as the caller promises.
                unsafe { state.adopt_short(label, rank, shape, address, buf.len) }
                    .map(Id::from_bits)
            }
            _ => None,
        }
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn match_or_post(&mut self, pattern: Pattern, buf: Buf, awaited: Awaited) -> Ticket {
        trace_receive(pattern, buf.len);
        let found = match self.state.check_buffer(buf).and_then(|()| self.find(pattern)) {
            Ok(found) => found,
            Err(error) => {
                let ticket = self.state.refuse_receive(pattern, error);
                self.tidy();
                return ticket;
            }
        };
        let state = &mut self.state;
        let id = match found {
            Some(_) => state.ops.insert(buf, pattern.key, Stage::Filling).ok(),
            None => {
                let room = state.ops.make_room().and_then(|()| state.posted.make_room());
                room.ok().and_then(|()| state.post(pattern, buf))
            }
        };
        if let Some(id) = id {
            state.ops[id].returnable = awaited == Awaited::Later;
            if let Some(entry) = found {
                state.unexpected.unlink(entry);
                self.adopt(id, entry);
            }
        }
        self.tidy();
        id.map_or(Ticket::OUT_OF_MEMORY, Ticket::in_flight)
    }

    /// The oldest waiting message that `pattern` accepts. Without one, makes sure that waiting
    /// for one cannot hang, or says why none can come.
    pub(crate) fn find(&mut self, pattern: Pattern) -> Result<Option<Entry>> {
        if !self.state.phase.is_open() {
            return Err(Error::Closed);
        }
        if self.state.is_alone() {
            self.drain_own_messages();
        }
        if let Some(entry) = self.state.unexpected.find(pattern)? {
            return Ok(Some(entry));
        }
        match pattern.source() {
            Some(rank) => self.watch(rank)?,
            None => self.state.watch_all()?,
        }
        Ok(None)
    }

    pub(crate) fn status_of(&self, entry: Entry) -> Status {
        let (key, kept) = self.state.unexpected.get(entry);
        Status::new(key, kept.len())
    }

    /// Keeps a waiting message from every receive but [`receive_claimed`](Self::receive_claimed).
    pub(crate) fn claim(&mut self, entry: Entry) {
        self.state.unexpected.unlink(entry);
        if self.state.unexpected.get(entry).1.offer().is_some() {
            self.state.claimed.insert(entry);
        }
    }

    /// Starts receiving a claimed message. If the receive cannot start, the message goes back.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    pub(crate) unsafe fn receive_claimed(
        &mut self,
        entry: Entry,
        buf: Buf,
        awaited: Awaited,
    ) -> Ticket {
        let buf = self.locate(buf);
        let (key, _) = self.state.unexpected.get(entry);
        let usable = match self.state.phase.is_open() {
            true => self.state.check_buffer(buf),
            false => Err(Error::Closed),
        };
        let ticket =
            match usable.and_then(|()| Ok(self.state.ops.insert(buf, key, Stage::Filling)?)) {
                Ok(id) => {
                    self.state.ops[id].returnable = awaited == Awaited::Later;
                    self.adopt(id, entry);
                    Ticket::in_flight(id)
                }
                Err(error) => {
                    match self.state.phase.is_open() {
                        true => self.restore(entry),
                        false => self.discard(entry),
                    }
                    self.state.refuse(error)
                }
            };
        self.tidy();
        ticket
    }

    /// Drops a claimed message, and lets its sender go on.
    pub(crate) fn discard(&mut self, entry: Entry) {
        self.state.discard(entry, wire::Fin::RECEIVED);
        self.tidy();
    }

    /// Gives a message that is in no queue to a receive that is in none either.
    pub(super) fn adopt(&mut self, id: Id, entry: Entry) {
        let state = &mut self.state;
        let arrival = state.unexpected.arrival(entry);
        let (key, kept, filled) = state.take_kept(entry, Target::Receive(id));
        let (rank, len) = (Rank(key.rank), kept.len());
        state.ops[id].matched(key, len, arrival);
        match kept {
            Kept::Inline { bytes, .. } => state.deliver(id, 0, &bytes[..len]),
            Kept::Stored(stored) => {
                state.deliver(id, 0, stored.bytes(filled));
                state.stash.put(stored);
            }
            Kept::Offer(offer) => return self.accept(id, offer, &[]),
            Kept::Granted(granted) => return self.accept(id, granted.0, &granted.1),
            Kept::Fetched(fetched) => return state.inherit(id, fetched.content),
            Kept::Lost { why, .. } => {
                let error = match why {
                    Loss::OutOfMemory => Error::OutOfMemory,
                    Loss::Incomplete => {
                        state.peers[rank].gone().cloned().unwrap_or(Error::Aborted { rank })
                    }
                };
                state.ops[id].set_error(error);
                state.ops[id].extra().copy = None;
            }
        }
        if filled == len {
            state.conclude(id);
        }
    }

    /// Cancels a receive that nothing has matched, and says whether it was one.
    pub(crate) fn cancel_posted(&mut self, id: Id) -> bool {
        let posted = |op: &mut super::op::Op| matches!(op.stage, Stage::Posted | Stage::PostedAny);
        let posted = self.state.ops.live(id).is_some_and(posted);
        if posted {
            self.state.fail(id, Error::Cancelled);
        }
        posted
    }

    pub(crate) fn cancel(&mut self, ticket: Ticket) -> bool {
        ticket.id().is_some_and(|id| self.cancel_posted(id))
    }
}

impl State {
    /// `None` unless there is room already.
    #[inline(always)]
    fn post(&mut self, pattern: Pattern, buf: Buf) -> Option<Id> {
        let stage = if pattern.source().is_some() { Stage::Posted } else { Stage::PostedAny };
        let place = self.posted.vacancy()?;
        let id = self.ops.fill(buf, pattern.key, stage)?;
        place.fill(pattern, id.index);
        Some(id)
    }

    #[inline(always)]
    pub(super) fn on_eager(&mut self, key: Key, data: &[u8]) -> btl::Result<()> {
        if level_enabled!(Level::DEBUG) {
            trace_arrival(aside(key), data.len());
        }
        let Some(index) = self.posted.take(key)? else {
            return self.keep_whole(key.context, key.rank, key.tag, data);
        };
        let id = self.ops.id(index);
        let (arrival, op) = (self.next_arrival(), &mut self.ops[id]);
        (op.key, op.len, op.arrival) = (key, data.len(), arrival);
        match op.buf.place {
            Place::Host(address) if data.len() <= op.buf.len => {
                // SAFETY: the buffer is writable until the receive is over, and long enough.
                copy(unsafe { slice::from_raw_parts_mut(address, data.len()) }, data);
                self.complete(id);
            }
            _ => self.deliver_whole(id, data),
        }
        if data.len() > INLINE {
            self.repay(Rank(key.rank), cost(data.len()));
        }
        Ok(())
    }

    #[inline(never)]
    fn deliver_whole(&mut self, id: Id, data: &[u8]) {
        let op = &mut self.ops[id];
        op.matched(op.key, op.len, op.arrival);
        self.deliver(id, 0, data);
        self.conclude(id);
    }

    /// Numbers a message that has just arrived.
    #[inline(always)]
    pub(super) fn next_arrival(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    pub(super) fn on_first(&mut self, rank: Rank, head: First, data: &[u8]) -> btl::Result<()> {
        if head.len == BROKEN {
            return Ok(());
        }
        let (key, len) = (head.label.from(rank), wire::length(head.len)?);
        if data.len() > len || self.peers[rank].inflow.is_some() {
            return Err(violation("a first piece out of place"));
        }
        if data.len() == len {
            return self.on_eager(key, data);
        }
        trace_arrival(key, len);
        let target = match self.posted.take(key)? {
            None => self.keep_payload(key, len, data)?,
            Some(index) => {
                let (id, arrival) = (self.ops.id(index), self.next_arrival());
                self.ops[id].matched(key, len, arrival);
                self.deliver(id, 0, data);
                self.repay(rank, cost(len));
                Target::Receive(id)
            }
        };
        self.peers[rank].inflow = Some(Inflow { target, len, filled: data.len() });
        Ok(())
    }

    pub(super) fn on_more(&mut self, rank: Rank, offset: u64, data: &[u8]) -> btl::Result<()> {
        if offset == BROKEN {
            self.break_inflow(rank, Error::Aborted { rank });
            return Ok(());
        }
        let inflow = &mut self.peers[rank].inflow;
        let next = |at: &Inflow| offset == at.filled as u64 && data.len() <= at.len - at.filled;
        let Some(Inflow { target, len, filled }) = inflow.filter(next) else {
            return Err(violation("a piece out of place"));
        };
        let last = filled + data.len() == len;
        *inflow = (!last).then_some(Inflow { target, len, filled: filled + data.len() });
        match target {
            Target::Receive(id) => {
                self.deliver(id, filled, data);
                if last {
                    self.conclude(id);
                }
            }
            Target::Kept(entry) => {
                if let Kept::Stored(stored) = self.unexpected.payload_mut(entry) {
                    stored.append(filled, data);
                }
            }
            Target::Nowhere => {}
        }
        Ok(())
    }

    /// Gives up the message that is arriving from `rank`, if there is one.
    pub(super) fn break_inflow(&mut self, rank: Rank, error: Error) {
        match self.peers[rank].inflow.take() {
            Some(Inflow { target: Target::Receive(id), .. }) => self.fail(id, error),
            Some(Inflow { target: Target::Kept(entry), len, .. }) => {
                *self.unexpected.payload_mut(entry) = Kept::Lost { len, why: Loss::Incomplete };
            }
            _ => {}
        }
    }

    /// Takes the key in pieces, which go in registers.
    #[inline(never)]
    fn keep_whole(&mut self, context: u32, rank: u32, tag: u32, data: &[u8]) -> btl::Result<()> {
        let key = Key { context, rank, tag };
        if data.len() > INLINE || !self.phase.is_open() || self.peers.get(Rank(rank)).is_none() {
            return self.keep_payload(key, data.len(), data).map(drop);
        }
        // Filled in place, since moving bytes that have just been stored piecemeal stalls.
        let entry = self.keep(key, Kept::Inline { len: data.len() as u8, bytes: [0; INLINE] })?;
        if let Kept::Inline { bytes, .. } = self.unexpected.payload_mut(entry) {
            copy(&mut bytes[..data.len()], data);
        }
        Ok(())
    }

    /// Keeps a message of `len` bytes that starts with `data`, and says where the rest goes.
    #[inline(never)]
    fn keep_payload(&mut self, key: Key, len: usize, data: &[u8]) -> btl::Result<Target> {
        if !self.phase.is_open() {
            return Ok(Target::Nowhere);
        }
        self.charge(Rank(key.rank), cost(len))?;
        let kept = if let Ok(mut stored) = self.stash.take(len) {
            stored.append(0, data);
            Kept::Stored(stored)
        } else {
            Kept::Lost { len, why: Loss::OutOfMemory }
        };
        self.keep(key, kept).map(Target::Kept)
    }

    #[inline(always)]
    pub(super) fn keep(&mut self, key: Key, kept: Kept) -> btl::Result<Entry> {
        let arrival = self.next_arrival();
        let entry = self.unexpected.push(key, arrival, kept)?;
        let counters = &mut self.counters;
        counters.unexpected_messages += 1;
        counters.most_unexpected = counters.most_unexpected.max(self.unexpected.len() as u64);
        Ok(entry)
    }

    /// Takes a claimed message, with the number of its bytes that have arrived. Any others will
    /// go to `rest`.
    fn take_kept(&mut self, entry: Entry, rest: Target) -> (Key, Kept, usize) {
        self.forget_offer(entry);
        let (key, kept) = self.unexpected.free(entry);
        let (peer, cost) = (&mut self.peers[Rank(key.rank)], kept.cost());
        let mut filled = kept.len();
        if !self.claimed.is_empty() {
            self.claimed.remove(&entry);
        }
        if let Some(inflow) = &mut peer.inflow
            && inflow.target == Target::Kept(entry)
        {
            (inflow.target, filled) = (rest, inflow.filled);
        }
        if cost > 0 {
            self.discharge(Rank(key.rank), cost);
        }
        (key, kept, filled)
    }

    /// Drops a claimed message. The sender of an offer hears `verdict`.
    pub(super) fn discard(&mut self, entry: Entry, verdict: u64) {
        let (key, kept, _) = self.take_kept(entry, Target::Nowhere);
        if let Some(Offered { send, .. }) = kept.offer() {
            self.reply(Rank(key.rank), wire::FIN, wire::Fin { send, verdict });
        }
    }
}

fn trace_receive(pattern: Pattern, capacity: usize) {
    let Key { context, tag, .. } = pattern.key;
    let (rank, tag) =
        (pattern.source().map(|rank| rank.0), (!pattern.shape.any_tag()).then_some(tag));
    tracing::debug!(rank, context, tag, capacity, "receive");
}

#[cold]
#[inline(never)]
pub(super) fn trace_arrival(Key { context, rank, tag }: Key, len: usize) {
    tracing::debug!(rank, context, tag, len, "arrival");
}
