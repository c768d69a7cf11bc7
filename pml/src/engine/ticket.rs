//! What starting an operation gives, and what can be done with that.

use std::task::Waker;

use super::Engine;
use super::op::{Id, Owner, Stage};
use crate::buffer::{Buf, Place};
use crate::matching::Key;
use crate::{Error, Rank, Result, Status, Tag};

/// An operation in flight, which must be redeemed or abandoned exactly once, or else an outcome
/// that was known at the start.
///
/// It is two plain words rather than an enum so that it travels in registers. Copying a value that
/// has just been stored piecemeal waits for all earlier stores, and one of those is a cache miss on
/// the peer's ring.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ticket {
    /// The length of a message that has left, or one of the codes below, which no length reaches.
    len: usize,
    /// That message's rank and tag, or the operation's id.
    word: u64,
}

const IN_FLIGHT: usize = usize::MAX;
const REENTERED: usize = usize::MAX - 1;
const OUT_OF_MEMORY: usize = usize::MAX - 2;

impl Ticket {
    pub(crate) const REENTERED: Self = Self { len: REENTERED, word: 0 };
    pub(super) const OUT_OF_MEMORY: Self = Self { len: OUT_OF_MEMORY, word: 0 };

    #[inline]
    pub(crate) fn sent(key: Key, len: usize) -> Self {
        Self { len, word: u64::from(key.rank) << 32 | u64::from(key.tag) }
    }

    #[inline]
    pub(crate) fn in_flight(id: Id) -> Self {
        Self { len: IN_FLIGHT, word: id.to_bits() }
    }

    #[inline]
    pub(crate) fn id(self) -> Option<Id> {
        (self.len == IN_FLIGHT).then(|| Id::from_bits(self.word))
    }

    #[inline]
    pub(crate) fn is_sent(self) -> bool {
        self.len < OUT_OF_MEMORY
    }

    /// The outcome of a ticket that has no [`id`](Self::id).
    #[inline]
    pub(crate) fn outcome(self) -> Result<Status> {
        let Self { len, word } = self;
        match len {
            _ if self.is_sent() => {
                Ok(Status { rank: Rank((word >> 32) as u32), tag: Tag(word as u32), len })
            }
            OUT_OF_MEMORY => Err(Error::OutOfMemory),
            _ => Err(Error::Reentered),
        }
    }
}

impl Engine {
    /// Whether the operation is over. One that has been redeemed is.
    #[inline]
    pub(crate) fn is_done(&self, ticket: Ticket) -> bool {
        ticket.id().is_none_or(|id| !self.state.ops.holds(id) || self.has_outcome(id))
    }

    /// False only for an operation that has been redeemed.
    pub(crate) fn is_outstanding(&self, ticket: Ticket) -> bool {
        ticket.id().is_none_or(|id| self.state.ops.holds(id))
    }

    /// The outcome, if there is one yet. The ticket stays good.
    pub(crate) fn peek(&self, id: Id) -> Option<Result<Status>> {
        let op = &self.state.ops[id];
        (op.stage == Stage::Done).then(|| op.outcome())
    }

    /// Whether an operation that has not been redeemed is over.
    #[inline]
    pub(crate) fn has_outcome(&self, id: Id) -> bool {
        self.state.ops[id].stage == Stage::Done
    }

    /// The same for an id that may be stale or made up.
    #[inline(always)]
    pub(crate) fn is_delivered(&self, id: Id) -> bool {
        self.state.ops.holds(id) && self.has_outcome(id)
    }

    /// The buffer of such an id, if it is in host memory and a token may still stand for it.
    #[inline]
    pub(crate) fn host_buffer(&mut self, id: Id) -> Option<(*mut u8, usize)> {
        let op = self.state.ops.live(id)?;
        let ended = op.extra.as_ref().is_some_and(|extra| extra.taken_over || extra.unwatched);
        match op.buf {
            Buf { len, place: Place::Host(address) } if !ended => Some((address, len)),
            _ => None,
        }
    }

    pub(crate) fn disown_token(&mut self, id: Id) {
        self.state.ops[id].extra().taken_over = true;
    }

    /// The outcome, if there is one yet, in exchange for the ticket.
    pub(crate) fn redeem(&mut self, id: Id) -> Option<Result<Status>> {
        let outcome = self.peek(id)?;
        if self.state.ops[id].extra.take().is_some_and(|extra| extra.bears_news) {
            self.state.note_failure_heard(&outcome);
        }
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

    /// Gives up a ticket. A receive consumes no message. An operation that is not over takes
    /// `buffer` along and goes on.
    pub(crate) fn abandon(&mut self, id: Id, buffer: impl FnOnce() -> Box<dyn Send>) {
        self.disown(id, buffer);
        self.tidy();
    }

    pub(super) fn disown(&mut self, id: Id, buffer: impl FnOnce() -> Box<dyn Send>) {
        self.unpost(id);
        self.state.stop_watching(id);
        if self.redeem(id).is_none() {
            self.state.set_owner(id, Owner::Parked(buffer()));
        }
    }

    /// Takes back whatever can be of an operation that will be waited for only to free its buffer.
    pub(crate) fn recall(&mut self, ticket: Ticket) {
        if let Some(id) = ticket.id() {
            self.unpost(id);
        }
        self.retract(ticket);
    }

    /// Cuts off the peer that an operation is waiting for, if it is not over.
    pub(crate) fn stop_waiting_for(&mut self, ticket: Ticket) {
        let Some(op) = ticket.id().and_then(|id| self.state.ops.live(id)) else { return };
        if op.is_active() {
            let rank = Rank(op.key.rank);
            self.warn(format_args!("a scope that was unwinding had to disconnect {rank}"));
            self.expel(rank, "it made no call while a scope here was unwinding");
            self.tidy();
        }
    }

    /// Has `waker` woken when the operation, which is not over, ends.
    pub(crate) fn wake_on(&mut self, id: Id, waker: Waker) {
        self.state.set_owner(id, Owner::Task(waker));
    }

    /// Whether a task waits for an operation.
    pub(crate) fn is_awaited(&self) -> bool {
        self.state.ops.awaited > 0
    }

    /// How many operations are not over.
    pub(super) fn in_flight(&self) -> u64 {
        self.state.ops.started - self.state.counters.completions
    }

    /// Whether a peer waits for something that has not left.
    pub(crate) fn has_backlog(&self) -> bool {
        !self.state.backlog.is_empty()
    }

    /// Whether anything that has been started still needs progress.
    pub(crate) fn has_work(&self) -> bool {
        self.in_flight() > 0 || self.has_backlog()
    }

    /// Changes whenever an operation ends.
    #[inline]
    pub(crate) fn completions(&self) -> u64 {
        self.state.counters.completions
    }
}
