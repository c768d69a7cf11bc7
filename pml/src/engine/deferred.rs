//! Requests and messages that were dropped inside the engine, as by a convertor.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::Engine;
use super::op::{Id, Owner};
use crate::matching::Entry;

pub(crate) enum Dropped {
    /// An operation, with its buffer.
    Request(Id, Box<dyn Send>),
    Message(Entry),
}

/// Holds them until the engine can attend to them. Only the thread that is inside the engine uses
/// it, so the flag needs no ordering.
#[derive(Default)]
pub(crate) struct Deferred {
    list: Mutex<Vec<Dropped>>,
    is_pending: AtomicBool,
}

impl Deferred {
    pub(crate) fn push(&self, dropped: Dropped) {
        self.list.lock().unwrap_or_else(PoisonError::into_inner).push(dropped);
        self.is_pending.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Relaxed)
    }

    fn take(&self) -> Vec<Dropped> {
        self.is_pending.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.list.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Engine {
    pub(crate) fn deferred(&self) -> Arc<Deferred> {
        Arc::clone(&self.state.deferred)
    }

    pub(super) fn run_deferred(&mut self) {
        if !self.state.deferred.is_pending() {
            return;
        }
        for dropped in self.state.deferred.take() {
            match dropped {
                Dropped::Request(id, buffer) => {
                    // Held here, the buffer would be freed by a panic while a peer could reach it.
                    let mut buffer = std::mem::ManuallyDrop::new(Some(buffer));
                    self.disown(id, || buffer.take().expect("parked only once"));
                    self.state.released.extend(buffer.take().map(Owner::Parked));
                }
                Dropped::Message(entry) => self.state.discard(entry, super::wire::Fin::RECEIVED),
            }
        }
    }
}
