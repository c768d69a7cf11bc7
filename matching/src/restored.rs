//! Messages that had matched a receive, and have been put back.
//!
//! Each belongs somewhere in the middle of the unexpected queue, whose lists grow only at their
//! ends. So they are kept apart, sorted by arrival, and a search takes the older of two candidates.

use std::collections::BTreeMap;

use crate::pattern::Shape;
use crate::{Entry, Envelope, Pattern};

/// Holds each message once for every shape of pattern.
#[derive(Debug, Default)]
pub(crate) struct Restored(BTreeMap<(Shape, Envelope, u64), Entry>);

impl Restored {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn insert(&mut self, key: Envelope, arrival: u64, entry: Entry) {
        self.0.extend(Shape::ALL.map(|shape| ((shape, key.masked(shape), arrival), entry)));
    }

    pub(crate) fn remove(&mut self, key: Envelope, arrival: u64) {
        for shape in Shape::ALL {
            self.0.remove(&(shape, key.masked(shape), arrival));
        }
    }

    /// The oldest message that `pattern` accepts.
    pub(crate) fn find(&self, Pattern { key, shape }: Pattern) -> Option<Entry> {
        self.0.range((shape, key, 0)..=(shape, key, u64::MAX)).next().map(|(_, &entry)| entry)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry> {
        let once_each = self.0.iter().take_while(|((shape, ..), _)| *shape == Shape::EXACT);
        once_each.map(|(_, &entry)| entry)
    }
}
