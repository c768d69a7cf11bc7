//! Telling foreign addresses from ordinary ones, on a fast path.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Memory;

/// Asks a [`Memory`] whether addresses belong to it, and stops asking once none can.
///
/// With no memory, or one that [is absent](Memory::is_absent), a question costs the test of a flag.
#[derive(Default)]
pub struct Classifier {
    memory: Option<Arc<dyn Memory>>,
    /// Only ever cleared, so a thread that sees it late merely asks once more.
    worth_asking: AtomicBool,
}

impl Classifier {
    /// A classifier for `memory`, which it does not call before the first question.
    pub fn new(memory: Option<Arc<dyn Memory>>) -> Self {
        Self { worth_asking: memory.is_some().into(), memory }
    }

    /// The memory that it asks.
    #[inline]
    pub fn memory(&self) -> Option<&Arc<dyn Memory>> {
        self.memory.as_ref()
    }

    /// Whether every address is known to be ordinary.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.worth_asking.load(Relaxed)
    }

    /// Whether `address` lies in that memory.
    #[inline(always)]
    pub fn is_foreign(&self, address: *const u8) -> bool {
        self.worth_asking.load(Relaxed) && self.ask(address)
    }

    #[inline(never)]
    fn ask(&self, address: *const u8) -> bool {
        let Some(memory) = &self.memory else { return false };
        let is_foreign = memory.classify(address).is_some();
        if !is_foreign && memory.is_absent() {
            self.worth_asking.store(false, Relaxed);
        }
        is_foreign
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Classifier").field(&self.memory().map(|memory| memory.family())).finish()
    }
}
