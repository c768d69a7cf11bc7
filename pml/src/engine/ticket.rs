//! What starting an operation gives.

use super::op::Id;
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
    pub(super) fn sent(key: Key, len: usize) -> Self {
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
