//! The table of sends and receives in flight.

use std::collections::VecDeque;
use std::mem;
use std::ops::{Index, IndexMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use btl::{Declined, Staged};
use bytemuck::{Pod, Zeroable};

use super::transfer::Exposed;
use crate::buffer::Buf;
use crate::error::OutOfMemory;
use crate::matching::{Entry, Key};
use crate::{Deadline, Error, Result, Status};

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
    /// A receive whose message another one is still taking in, and will pass on.
    Inheriting,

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
    /// Whether it is a receive that has to put its message back if nobody waits for it.
    pub(super) returnable: bool,
    generation: u32,
    /// The number of a matched message among all that have arrived.
    pub(super) arrival: u64,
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
    /// Whether its token has ended, though it has not.
    pub(super) taken_over: bool,
    /// Whether it is a send that has failed.
    pub(super) undelivered: bool,
    /// Whether it is a buffered send, which has been reported complete and so must be delivered.
    pub(super) buffered: bool,
    /// When to warn, if it is a send that is offered only for lack of credit.
    pub(super) stalled: Option<Deadline>,
    /// Whether it is a receive from any source that was ended by the news of a peer's failure.
    pub(super) bears_news: bool,
    /// Room for the whole message, beside a buffer that could not give it back.
    pub(super) copy: Option<Vec<u8>>,
    pub(super) heir: Option<Heir>,
    /// The operation at the other end, or the receive that this one inherits from.
    pub(super) remote: Id,
    /// How much the receiver asked for, and whether it wants that in order.
    pub(super) wanted: usize,
    pub(super) in_order: bool,
    /// Whether it is a send that is offered only because it is one of many.
    pub(super) in_bulk: bool,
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

/// Where the message goes when a receive that does not consume it is over.
#[derive(Debug, Clone, Copy)]
pub(super) enum Heir {
    Entry(Entry),
    Receive(Id),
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
    pub(crate) fn release(owners: impl IntoIterator<Item = Self>) {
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

    /// Makes it the receive of a message.
    pub(super) fn matched(&mut self, key: Key, len: usize, arrival: u64) {
        (self.key, self.len, self.arrival, self.stage) = (key, len, arrival, Stage::Filling);
        if self.returnable && !self.buf.can_give_back(len) {
            self.extra().copy = bytemuck::try_zeroed_vec(len).ok();
        }
    }

    pub(super) fn is_in_bulk(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.in_bulk)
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

    pub(super) fn outcome(&self) -> Result<Status> {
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
    pub(super) awaited: usize,
    /// Operations that have ever been put in the table.
    pub(super) started: u64,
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
        self.started += 1;
        (op.buf, op.key, op.len, op.moved) = (buf, key, buf.len, 0);
        (op.stage, op.returnable) = (stage, false);
        Some(Id { index: index as u32, generation: op.generation })
    }

    #[cold]
    fn grow(&mut self) -> Result<(), OutOfMemory> {
        let moved = u32::try_from(self.slots.len() + 1).map_err(|_| OutOfMemory)? as usize;
        self.slots.try_reserve(1)?;
        let (buf, key, stage) = (Buf::EMPTY, Key::default(), Stage::Free);
        let (returnable, generation, arrival, len, extra) = (false, 1, 0, 0, None);
        self.slots.push(Op { buf, key, stage, returnable, generation, arrival, len, moved, extra });
        Ok(())
    }

    /// Frees the slot of an operation that has no `extra` any more.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) {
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

    /// Whether the slot of `id` has not been freed since.
    #[inline(always)]
    pub(super) fn holds(&self, id: Id) -> bool {
        self.slots.get(id.index as usize).is_some_and(|op| op.generation == id.generation)
    }

    /// The operation, unless `id` is stale or made up.
    pub(super) fn live(&mut self, id: Id) -> Option<&mut Op> {
        let op = self.slots.get_mut(id.index as usize)?;
        (op.generation == id.generation && op.stage != Stage::Free).then_some(op)
    }

    /// The next `wanted` operation from slot `from`, which moves past it. This needs no memory, and
    /// the operations can be changed in between.
    pub(super) fn next(&self, from: &mut u32, wanted: impl Fn(&Op) -> bool) -> Option<Id> {
        let mut rest = self.slots[*from as usize..].iter();
        *from += rest.position(|op| op.stage != Stage::Free && wanted(op))? as u32 + 1;
        Some(self.id(*from - 1))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Op> {
        self.slots.iter().filter(|op| op.stage != Stage::Free)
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
