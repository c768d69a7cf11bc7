//! MPI's matching rules, in constant time however deep the queues are.
//!
//! A message takes the oldest posted receive that accepts it, and a receive the oldest message.
//! Usually that is the oldest entry of all, so both queues look there first and hash nothing.
//! An entry goes into an [`index`] only once a search has had to pass it, which happens to it at
//! most once for each [`Shape`].

mod index;
mod posted;
mod restored;
#[cfg(test)]
mod tests;
mod unexpected;

use std::fmt;

pub(crate) use posted::Posted;
pub(crate) use unexpected::{Entry, Unexpected};

/// Ends a list of nodes.
const NONE: u32 = u32::MAX;

/// What matching compares. It starts like a packet's label, so that both move as one word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub(crate) struct Key {
    pub(crate) context: u32,
    pub(crate) tag: u32,
    /// The other side.
    pub(crate) rank: u32,
}

impl Key {
    /// This key with zero in the fields that `shape` leaves open.
    #[inline]
    pub(crate) fn masked(self, shape: Shape) -> Self {
        Self {
            context: self.context,
            rank: if shape.any_source() { 0 } else { self.rank },
            tag: if shape.any_tag() { 0 } else { self.tag },
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "context {}, rank {}, tag {}", self.context, self.rank, self.tag)
    }
}

/// Which fields of a pattern are wildcards.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape(u8);

impl Shape {
    const EXACT: Self = Self(0);
    const ALL: [Self; 4] = [Self(0), Self(1), Self(2), Self(3)];

    #[inline]
    pub(crate) fn new(any_source: bool, any_tag: bool) -> Self {
        Self(u8::from(any_source) | u8::from(any_tag) << 1)
    }

    #[inline]
    pub(crate) fn any_source(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    pub(crate) fn any_tag(self) -> bool {
        self.0 & 2 != 0
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0 & 3)
    }
}
