//! What is kept of a message that arrives before its receive.

use freelist::{Config, Item, SizeClasses};

use super::op::Id;
use super::wire::{INLINE, cost};
use crate::error::OutOfMemory;
use crate::matching::Unexpected;
use crate::{Error, Result};

// Envelopes are never refused, so their cost is a promise.
static_assertions::const_assert!(Unexpected::<Kept>::BYTES_PER_ENTRY <= 136);

#[derive(Debug)]
pub(super) enum Kept {
    Inline {
        len: u8,
        bytes: [u8; INLINE],
    },
    /// Payload, perhaps still arriving.
    Stored(Stored),
    Offer(Offered),
    /// An offer with grants, which count against the sender's allowance as payload does.
    Granted(Box<(Offered, Vec<u8>)>),
    Fetched(Box<Fetched>),
    Lost {
        len: usize,
        why: Loss,
    },
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Offered {
    pub(super) len: usize,
    pub(super) send: Id,
    pub(super) can_put: bool,
    pub(super) buffered: bool,
}

/// A message that a receive has taken in without consuming it: one that was put back, or one that
/// was fetched before its own receive so that its sender could go on.
#[derive(Debug)]
pub(super) struct Fetched {
    pub(super) len: usize,
    /// What it takes of the budget.
    pub(super) cost: usize,
    pub(super) content: Content,
}

#[derive(Debug)]
pub(super) enum Content {
    /// That receive is still under way.
    Arriving(Id),
    Whole(Vec<u8>),
    Failed(Error),
}

impl From<Result<Vec<u8>>> for Content {
    fn from(outcome: Result<Vec<u8>>) -> Self {
        outcome.map_or_else(Self::Failed, Self::Whole)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Loss {
    OutOfMemory,
    /// The sender gave it up, or ended, part of the way through.
    Incomplete,
}

impl Default for Kept {
    fn default() -> Self {
        Self::Inline { len: 0, bytes: [0; INLINE] }
    }
}

impl Kept {
    /// The message's length.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Inline { len, .. } => usize::from(*len),
            Self::Stored(stored) => stored.len(),
            Self::Offer(Offered { len, .. }) | Self::Lost { len, .. } => *len,
            Self::Granted(granted) => granted.0.len,
            Self::Fetched(fetched) => fetched.len,
        }
    }

    /// What its sender was charged.
    pub(super) fn cost(&self) -> usize {
        match self {
            Self::Offer(_) => 0,
            Self::Granted(granted) => cost(granted.1.len()),
            Self::Fetched(fetched) => fetched.cost,
            _ => cost(self.len()),
        }
    }

    pub(super) fn offered(offer: Offered, grants: Vec<u8>) -> Self {
        if grants.is_empty() {
            Self::Offer(offer)
        } else {
            Self::Granted(Box::new((offer, grants)))
        }
    }

    pub(super) fn offer(&self) -> Option<Offered> {
        match self {
            Self::Offer(offer) => Some(*offer),
            Self::Granted(granted) => Some(granted.0),
            _ => None,
        }
    }
}

/// Room for a payload. Each kind starts with the payload's length.
#[derive(Debug)]
pub(super) enum Stored {
    Pooled(Item<usize>),
    Heap(Box<(usize, Vec<u8>)>),
}

impl Stored {
    fn len(&self) -> usize {
        match self {
            Self::Pooled(item) => *item.header(),
            Self::Heap(heap) => heap.0,
        }
    }

    /// Appends `data`, which fits, to the `filled` bytes that are there.
    pub(super) fn append(&mut self, filled: usize, data: &[u8]) {
        match self {
            Self::Pooled(item) => btl::copy(&mut item.buffer_mut()[filled..][..data.len()], data),
            Self::Heap(heap) => heap.1.extend_from_slice(data),
        }
    }

    pub(super) fn bytes(&self, filled: usize) -> &[u8] {
        match self {
            Self::Pooled(item) => &item.buffer()[..filled],
            Self::Heap(heap) => &heap.1,
        }
    }
}

/// Where payloads wait: in pools, or on the heap if they are longer than transports send unasked.
pub(super) struct Stash(SizeClasses<usize>);

impl Stash {
    pub(super) fn new() -> Result<Self> {
        let config = Config::new().initial(0).step(4);
        SizeClasses::new(2 * INLINE..=256 << 10, config).map(Self).map_err(Error::setup)
    }

    pub(super) fn take(&mut self, len: usize) -> Result<Stored, OutOfMemory> {
        if len <= self.0.largest() {
            return self.0.take(len, len).map(Stored::Pooled).map_err(|_| OutOfMemory);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len)?;
        Ok(Stored::Heap(Box::new((len, bytes))))
    }

    pub(super) fn put(&mut self, stored: Stored) {
        if let Stored::Pooled(item) = stored {
            self.0.put(item);
        }
    }
}
