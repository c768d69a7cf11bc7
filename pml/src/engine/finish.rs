//! How operations end.

use super::State;
use super::op::{Id, Owner, Stage};
use super::ticket::Ticket;
use crate::Error;
use crate::buffer::Buf;
use crate::error::OutOfMemory;
use crate::matching::Key;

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
        if let Some(heir) = self.ops[id].extra().heir.take() {
            self.bequeath(id, heir);
        }
        let op = &mut self.ops[id];
        let Some(owner) = op.extra().owner.take() else { return };
        match owner {
            Owner::Task(_) => self.ops.awaited -= 1,
            Owner::Parked(_) => {
                op.extra = None;
                self.ops.remove(id);
            }
        }
        self.released.push_back(owner);
    }

    /// Makes room for every operation to settle. One must, before a peer or device uses its buffer.
    pub(super) fn prepare_to_settle(&mut self) -> Result<(), OutOfMemory> {
        Ok(self.settling.try_reserve(self.ops.high_water() - self.settling.len())?)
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
            Stage::Posted | Stage::PostedAny => {
                op.returnable = false;
                self.posted.remove(id.index);
            }
            Stage::Filling | Stage::Getting | Stage::Pulling | Stage::Inheriting => {
                op.extra().copy = None;
            }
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
        if extra.undelivered && self.unseen_failure.is_none() {
            self.unseen_failure = extra.error.clone();
            self.undelivered = self.undelivered.take().or(extra.error.clone());
        }
    }

    /// A ticket for an operation that could not start.
    #[cold]
    pub(super) fn refuse(&mut self, error: Error) -> Ticket {
        let Ok(id) = self.ops.insert(Buf::EMPTY, Key::default(), Stage::Done) else {
            return Ticket::OUT_OF_MEMORY;
        };
        self.ops[id].set_error(error);
        self.counters.completions += 1;
        Ticket::in_flight(id)
    }

    pub(super) fn set_owner(&mut self, id: Id, owner: Owner) {
        self.ops.awaited += usize::from(matches!(owner, Owner::Task(_)));
        if let Some(earlier) = self.ops[id].extra().owner.replace(owner) {
            self.ops.awaited -= 1;
            // Dropped, not woken.
            self.released.push_back(Owner::Parked(Box::new(earlier)));
        }
    }
}
