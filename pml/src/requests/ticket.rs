//! What starting an operation gives.

use bytemuck::{Pod, Zeroable};
use matching::Envelope;

use crate::{Error, Rank, Result, Status, Tag};

/// Names an operation, also on the wire. The generation tells it from later users of its slot,
/// and is always odd.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Id {
    pub(super) generation: u32,
    pub(super) index: u32,
}

impl Id {
    /// The operation's slot, which is a small number.
    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        self.index
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.index) << 32 | u64::from(self.generation)
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { generation: bits as u32, index: (bits >> 32) as u32 }
    }
}

/// An operation in flight, whose result must be taken or abandoned exactly once, or else a result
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
    pub(crate) const OUT_OF_MEMORY: Self = Self { len: OUT_OF_MEMORY, word: 0 };

    #[inline]
    pub(crate) fn sent(envelope: Envelope, len: usize) -> Self {
        Self { len, word: u64::from(envelope.rank) << 32 | u64::from(envelope.tag) }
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

    /// The result of a ticket that has no [`id`](Self::id).
    #[inline]
    pub(crate) fn outcome(self) -> Result<Status> {
        let Self { len, word } = self;
        match self.is_sent() {
            true => Ok(Status { rank: Rank((word >> 32) as u32), tag: Tag(word as u32), len }),
            false => Err(self.refusal()),
        }
    }

    /// Why an operation that is neither sent nor in flight has not started.
    #[inline]
    pub(crate) fn refusal(self) -> Error {
        if self.len == OUT_OF_MEMORY { Error::OutOfMemory } else { Error::Reentered }
    }
}
