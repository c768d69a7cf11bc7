//! The contexts that a layer above has given up.

use std::collections::BTreeSet;

use crate::Context;

#[derive(Debug, Default)]
pub(crate) struct Discarded {
    all: BTreeSet<Context>,
    /// Those in which messages may be waiting to be dropped.
    unswept: BTreeSet<Context>,
}

impl Discarded {
    pub(crate) fn insert(&mut self, context: Context) {
        self.all.insert(context);
        self.unswept.insert(context);
    }

    #[inline(always)]
    pub(crate) fn contains(&self, context: u32) -> bool {
        !self.all.is_empty() && self.search(Context(context))
    }

    #[cold]
    fn search(&self, context: Context) -> bool {
        self.all.contains(&context)
    }

    /// Notes that a message in `context` has been queued.
    #[inline(always)]
    pub(super) fn note_arrival(&mut self, context: u32) {
        if self.contains(context) {
            self.insert(Context(context));
        }
    }

    /// A context whose messages the caller will now drop.
    pub(crate) fn next_unswept(&mut self) -> Option<Context> {
        self.unswept.pop_first()
    }
}
