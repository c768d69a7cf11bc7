//! Sends and receives in flight, and how they end.

use std::collections::VecDeque;
use std::mem;
use std::ops::{Index, IndexMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use btl::{Declined, Staged};
use bytemuck::{Pod, Zeroable};

use super::ticket::Ticket;
use super::transfer::Exposed;
use super::{Engine, State};
use crate::buffer::{Buf, Place};
use crate::error::OutOfMemory;
use crate::matching::Key;
use crate::{Error, Result, Status};

/// Names an operation, also on the wire. The generation tells it from later users of its slot,
/// and is always odd.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Id {
    generation: u32,
    pub(super) index: u32,
}

impl Id {
    #[inline(always)]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.index) << 32 | u64::from(self.generation)
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { generation: bits as u32, index: (bits >> 32) as u32 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Free,

    /// A receive for one source that nothing has matched.
    Posted,
    /// The same for any source.
    PostedAny,
    /// A receive whose message is arriving unasked.
    Filling,
    /// A receive that is reading the sender's buffer.
    Getting,
    /// A receive that has asked the sender to move the data.
    Pulling,

    /// A send of which nothing has left.
    Queued,
    /// A send whose first piece has left unasked.
    Continuing,
    /// A send that needs a handshake, and whose offer has not left.
    Offering,
    /// A send that waits for the answer to its offer.
    Offered,
    /// A send that is writing the receiver's buffer.
    Putting,
    /// A send whose pieces have been asked for.
    Streaming,

    /// Finished, but a peer or a device may still be using the buffer.
    Settling,
    Done,
}

pub(super) struct Op {
    pub(super) buf: Buf,
    /// The message's, once there is one; before that, the receive's pattern.
    pub(super) key: Key,
    pub(super) stage: Stage,
    generation: u32,
    /// The message's length.
    pub(super) len: usize,
    /// Bytes sent or received so far. In a free slot, the next free one.
    pub(super) moved: usize,
    pub(super) extra: Option<Box<Extra>>,
}

/// All that an eager message in host memory does without.
#[derive(Default)]
pub(super) struct Extra {
    pub(super) error: Option<Error>,
    pub(super) owner: Option<Owner>,
    /// Whether nobody will look at the outcome.
    pub(super) unwatched: bool,
    /// Whether it is a send that has failed.
    pub(super) undelivered: bool,
    /// The operation at the other end.
    pub(super) remote: Id,
    /// How much the receiver asked for, and whether it wants that in order.
    pub(super) wanted: usize,
    pub(super) in_order: bool,
    /// Whether the sender could put.
    pub(super) can_put: bool,
    /// Grants for the offer, once the buffer has been exposed or found not to need it.
    pub(super) grants: Option<Vec<u8>>,
    pub(super) exposed: Vec<Exposed>,
    /// Gets, puts and staged writes under way.
    pub(super) pending: u32,
    pub(super) refusal: Option<Declined>,
    /// Staged reads, the first of which holds byte `moved`.
    pub(super) reads: VecDeque<Box<dyn Staged>>,
}

/// Who must hear that an operation is done.
pub(crate) enum Owner {
    /// Its request was dropped, and left this buffer behind.
    Parked(#[expect(dead_code, reason = "kept to be dropped")] Box<dyn Send>),
    Task(Waker),
}

impl Owner {
    /// Drops buffers and wakes tasks. A panic in them stops here, since the caller may have an
    /// operation in flight on a borrowed buffer.
    #[cold]
    pub(crate) fn release(owners: Vec<Self>) {
        for owner in owners {
            mem::forget(catch_unwind(AssertUnwindSafe(|| match owner {
                Self::Task(waker) => waker.wake(),
                parked @ Self::Parked(_) => drop(parked),
            })));
        }
    }
}

impl Op {
    pub(super) fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    #[inline]
    pub(super) fn error(&self) -> Option<&Error> {
        self.extra.as_ref()?.error.as_ref()
    }

    /// Keeps the first error.
    #[cold]
    pub(super) fn set_error(&mut self, error: Error) {
        self.extra().error.get_or_insert(error);
    }

    /// Whether its outcome is still open.
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.stage, Stage::Free | Stage::Settling | Stage::Done)
    }

    fn outcome(&self) -> Result<Status> {
        let status = Status::new(self.key, self.len);
        match self.error() {
            Some(error) => Err(error.clone()),
            None if self.len > self.buf.len => {
                Err(Error::Truncated { status, capacity: self.buf.len })
            }
            None => Ok(status),
        }
    }
}

#[derive(Default)]
pub(super) struct Ops {
    slots: Vec<Op>,
    /// The first free slot, or the number of slots.
    free: usize,
    /// Operations that a task waits for.
    awaited: usize,
}

impl Ops {
    #[inline(always)]
    pub(super) fn insert(&mut self, buf: Buf, key: Key, stage: Stage) -> Result<Id, OutOfMemory> {
        self.make_room()?;
        self.fill(buf, key, stage).ok_or(OutOfMemory)
    }

    #[inline(always)]
    pub(super) fn make_room(&mut self) -> Result<(), OutOfMemory> {
        if self.free < self.slots.len() { Ok(()) } else { self.grow() }
    }

    /// Takes a free slot, if there is one.
    #[inline(always)]
    pub(super) fn fill(&mut self, buf: Buf, key: Key, stage: Stage) -> Option<Id> {
        let index = self.free;
        let op = self.slots.get_mut(index)?;
        self.free = op.moved;
        (op.buf, op.key, op.stage, op.len, op.moved) = (buf, key, stage, buf.len, 0);
        Some(Id { index: index as u32, generation: op.generation })
    }

    #[cold]
    fn grow(&mut self) -> Result<(), OutOfMemory> {
        let moved = u32::try_from(self.slots.len() + 1).map_err(|_| OutOfMemory)? as usize;
        self.slots.try_reserve(1)?;
        let (buf, key, stage) = (Buf::EMPTY, Key::default(), Stage::Free);
        self.slots.push(Op { buf, key, stage, generation: 1, len: 0, moved, extra: None });
        Ok(())
    }

    /// Frees the slot of an operation that has no `extra` any more.
    #[inline(always)]
    fn remove(&mut self, id: Id) {
        let op = &mut self.slots[id.index as usize];
        op.stage = Stage::Free;
        op.generation = op.generation.wrapping_add(2);
        op.moved = mem::replace(&mut self.free, id.index as usize);
    }

    #[inline]
    pub(super) fn id(&self, index: u32) -> Id {
        Id { index, generation: self.slots[index as usize].generation }
    }

    #[inline(always)]
    pub(super) fn by_index(&mut self) -> &mut [Op] {
        &mut self.slots
    }

    /// The operation, unless `id` is stale or made up.
    pub(super) fn live(&mut self, id: Id) -> Option<&mut Op> {
        let op = self.slots.get_mut(id.index as usize)?;
        (op.generation == id.generation && op.stage != Stage::Free).then_some(op)
    }

    pub(super) fn select(&self, wanted: impl Fn(&Op) -> bool) -> Vec<Id> {
        let chosen = (0..).zip(&self.slots).filter(|(_, op)| op.stage != Stage::Free && wanted(op));
        chosen.map(|(index, _)| self.id(index)).collect()
    }

    pub(super) fn high_water(&self) -> usize {
        self.slots.len()
    }
}

impl Index<Id> for Ops {
    type Output = Op;

    #[inline]
    fn index(&self, id: Id) -> &Op {
        &self.slots[id.index as usize]
    }
}

impl IndexMut<Id> for Ops {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Op {
        &mut self.slots[id.index as usize]
    }
}

impl State {
    /// Ends an operation whose buffer nothing else can be using.
    #[inline(always)]
    pub(super) fn complete(&mut self, id: Id) {
        self.counters.completions += 1;
        let op = &mut self.ops[id];
        op.stage = Stage::Done;
        if op.extra.is_some() {
            self.tell_owner(id);
        }
    }

    #[inline(never)]
    fn tell_owner(&mut self, id: Id) {
        let op = &mut self.ops[id];
        let Some(owner) = op.extra().owner.take() else { return };
        match owner {
            Owner::Task(_) => self.ops.awaited -= 1,
            Owner::Parked(_) => {
                op.extra = None;
                self.ops.remove(id);
            }
        }
        self.released.push(owner);
    }

    /// Ends an operation as soon as peers and devices have let go of its buffer.
    pub(super) fn conclude(&mut self, id: Id) {
        self.stirred = true;
        let op = &mut self.ops[id];
        if let Some(extra) = &mut op.extra {
            extra.reads.clear();
            if extra.pending > 0 || !extra.exposed.is_empty() {
                op.stage = Stage::Settling;
                self.settling.push(id);
                self.chores = true;
                return;
            }
        }
        self.complete(id);
    }

    /// Ends an active operation with `error`.
    #[cold]
    pub(super) fn fail(&mut self, id: Id, error: Error) {
        let op = &mut self.ops[id];
        match op.stage {
            Stage::Posted | Stage::PostedAny => self.posted.remove(id.index),
            Stage::Filling | Stage::Getting | Stage::Pulling => {}
            _ => op.extra().undelivered = error != Error::Cancelled,
        }
        op.set_error(error);
        if op.extra().unwatched {
            self.stop_watching(id);
        }
        self.conclude(id);
    }

    /// Leaves it to `close` to report the failure of a send, now or later.
    pub(super) fn stop_watching(&mut self, id: Id) {
        let extra = self.ops[id].extra();
        extra.unwatched = true;
        if extra.undelivered && self.undelivered.is_none() {
            self.undelivered = extra.error.clone();
        }
    }

    /// A ticket for an operation that could not start.
    #[cold]
    pub(super) fn refuse(&mut self, error: Error) -> Ticket {
        let Ok(id) = self.ops.insert(Buf::EMPTY, Key::default(), Stage::Done) else {
            return Ticket::OUT_OF_MEMORY;
        };
        self.ops[id].set_error(error);
        Ticket::in_flight(id)
    }

    fn set_owner(&mut self, id: Id, owner: Owner) {
        self.ops.awaited += usize::from(matches!(owner, Owner::Task(_)));
        if let Some(earlier) = self.ops[id].extra().owner.replace(owner) {
            self.ops.awaited -= 1;
            // Dropped, not woken.
            self.released.push(Owner::Parked(Box::new(earlier)));
        }
    }
}

impl Engine {
    /// Whether the operation is over. One that has been redeemed is.
    #[inline]
    pub(crate) fn is_done(&self, ticket: Ticket) -> bool {
        let Some(id) = ticket.id() else { return true };
        let op = &self.state.ops[id];
        op.stage == Stage::Done || op.generation != id.generation
    }

    /// False only for an operation that has been redeemed.
    pub(crate) fn is_outstanding(&self, ticket: Ticket) -> bool {
        ticket.id().is_none_or(|id| self.state.ops[id].generation == id.generation)
    }

    /// The outcome, if there is one yet. The ticket stays good.
    pub(crate) fn peek(&self, id: Id) -> Option<Result<Status>> {
        let op = &self.state.ops[id];
        (op.stage == Stage::Done).then(|| op.outcome())
    }

    #[inline]
    pub(crate) fn is_over(&self, id: Id) -> bool {
        self.state.ops[id].stage == Stage::Done
    }

    /// The same for an id that may be stale or made up.
    #[inline(always)]
    pub(crate) fn is_delivered(&self, id: Id) -> bool {
        let op = self.state.ops.slots.get(id.index as usize);
        op.is_some_and(|op| op.generation == id.generation && op.stage == Stage::Done)
    }

    /// The buffer of such an id, if it is live and in host memory.
    #[inline]
    pub(crate) fn host_buffer(&mut self, id: Id) -> Option<(*mut u8, usize)> {
        let Buf { len, place: Place::Host(address) } = self.state.ops.live(id)?.buf else {
            return None;
        };
        Some((address, len))
    }

    /// The outcome, if there is one yet, in exchange for the ticket.
    pub(crate) fn redeem(&mut self, id: Id) -> Option<Result<Status>> {
        let outcome = self.peek(id)?;
        self.state.ops[id].extra = None;
        self.state.ops.remove(id);
        Some(outcome)
    }

    /// The same for an operation that is over, if it was a plain success.
    #[inline(always)]
    pub(crate) fn redeem_plain(&mut self, id: Id) -> Option<Status> {
        let op = &self.state.ops[id];
        if op.extra.is_some() || op.len > op.buf.len {
            return None;
        }
        let status = Status::new(op.key, op.len);
        self.state.ops.remove(id);
        Some(status)
    }

    /// Gives up a ticket. An unmatched receive is cancelled; anything else that is not over takes
    /// `buffer` along and goes on.
    pub(crate) fn abandon(&mut self, id: Id, buffer: impl FnOnce() -> Box<dyn Send>) {
        self.cancel(Ticket::in_flight(id));
        self.state.stop_watching(id);
        if self.redeem(id).is_none() {
            self.state.set_owner(id, Owner::Parked(buffer()));
        }
    }

    /// Has `waker` woken when the operation, which is not over, ends.
    pub(crate) fn wake_on(&mut self, id: Id, waker: Waker) {
        self.state.set_owner(id, Owner::Task(waker));
    }

    /// Whether a task waits for an operation, or a peer for something that has not left.
    pub(crate) fn has_errands(&self) -> bool {
        self.state.ops.awaited > 0 || !self.state.backlog.is_empty()
    }

    /// Changes whenever an operation ends.
    #[inline]
    pub(crate) fn completions(&self) -> u64 {
        self.state.counters.completions
    }
}
