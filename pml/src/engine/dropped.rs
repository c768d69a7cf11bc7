//! Requests and messages that were dropped inside the engine, as by a convertor.

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use matching::Entry;

use super::Engine;
use crate::peers::Verdict;
use crate::requests::Id;

pub(crate) enum Dropped {
    /// An operation, with its buffer, which even a panic must not free while a peer can reach it.
    Request(Id, ManuallyDrop<Option<Box<dyn Send>>>),
    Message(Entry),
}

/// Holds them until the engine can attend to them. Only the thread that is inside the engine uses
/// it, so the flag needs no ordering.
#[derive(Default)]
pub(crate) struct DropQueue {
    list: Mutex<Vec<Dropped>>,
    is_pending: AtomicBool,
}

impl DropQueue {
    pub(crate) fn push(&self, dropped: Dropped) {
        self.list.lock().unwrap_or_else(PoisonError::into_inner).push(dropped);
        self.is_pending.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Relaxed)
    }

    fn take(&self) -> Vec<Dropped> {
        self.is_pending.store(false, Ordering::Relaxed);
        mem::take(&mut self.list.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Engine {
    /// Says whether there were any.
    pub(super) fn take_dropped(&mut self) -> bool {
        if !self.dropped.is_pending() {
            return false;
        }
        for dropped in self.dropped.take() {
            match dropped {
                Dropped::Request(id, mut buffer) => {
                    self.put_back(id);
                    self.core.requests.abandon(id, || buffer.take().expect("it is taken once"));
                    buffer.take().into_iter().for_each(|it| self.core.requests.release(it));
                }
                Dropped::Message(entry) => {
                    self.receiver.discard(&mut self.core, entry, Verdict::Received);
                }
            }
        }
        true
    }
}
