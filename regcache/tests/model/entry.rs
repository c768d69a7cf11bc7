//! Stands in for the crate's `entry` module: an entry whose every use loom can see.

use std::rc::Rc;

use loom::cell::Cell;

use crate::Registrar;
use crate::slot::reference::Origin;

/// Ordinary memory that holds the address of a live entry. Loom fails the model if two accesses to
/// it race. Entries that share one stand for the successive contents of a slot.
pub(crate) type Memory = Rc<Cell<Option<usize>>>;

pub(crate) struct Entry<R: Registrar> {
    memory: Memory,
    pub(crate) details: Details<R>,
}

pub(crate) struct Details<R: Registrar> {
    pub(crate) process: Process,
    pub(crate) origin: Option<Origin<R>>,
}

/// A model never forks.
pub(crate) struct Process;

impl Process {
    pub(crate) fn is_current(&self) -> bool {
        true
    }
}

impl<R: Registrar> Entry<R> {
    pub(crate) fn new(memory: &Memory, address: usize) -> Self {
        memory.set(Some(address));
        Self { memory: Rc::clone(memory), details: Details { process: Process, origin: None } }
    }

    /// The address that the entry was made for, unless it has been released.
    pub(crate) fn address(&self) -> Option<usize> {
        self.memory.get()
    }
}

impl<R: Registrar> Drop for Entry<R> {
    fn drop(&mut self) {
        // A model that has failed is abandoned, and loom would panic again at any access.
        if !std::thread::panicking() {
            assert!(self.memory.replace(None).is_some(), "released twice");
        }
    }
}
