//! What is kept of a message that arrives before its receive.

use freelist::{Config, Item, SizeClasses};

use super::op::Id;
use super::wire::{INLINE, cost};
use crate::error::OutOfMemory;
use crate::matching::Unexpected;
use crate::{Error, Result};

// Envelopes are never refused, so their cost is a promise.
static_assertions::const_assert!(Unexpected::<Kept>::BYTES_PER_ENTRY <= 128);

#[derive(Debug)]
pub(super) enum Kept {
    Inline {
        len: u8,
        bytes: [u8; INLINE],
    },
    /// Payload, perhaps still arriving.
    Stored(Stored),
    Offer {
        len: usize,
        send: Id,
        can_put: bool,
    },
    /// An offer with grants, which count against the sender's allowance as payload does.
    Granted(Box<Offered>),
    Lost {
        len: usize,
        why: Loss,
    },
}

#[derive(Debug)]
pub(super) struct Offered {
    pub(super) len: usize,
    pub(super) send: Id,
    pub(super) can_put: bool,
    pub(super) grants: Vec<u8>,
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
            Self::Offer { len, .. } | Self::Lost { len, .. } => *len,
            Self::Granted(offer) => offer.len,
        }
    }

    /// What its sender was charged.
    pub(super) fn cost(&self) -> usize {
        match self {
            Self::Offer { .. } => 0,
            Self::Granted(offer) => cost(offer.grants.len()),
            _ => cost(self.len()),
        }
    }

    pub(super) fn offered_send(&self) -> Option<Id> {
        match self {
            Self::Offer { send, .. } => Some(*send),
            Self::Granted(offer) => Some(offer.send),
            _ => None,
        }
    }
}

impl From<Offered> for Kept {
    fn from(offer: Offered) -> Self {
        let Offered { len, send, can_put, .. } = offer;
        if offer.grants.is_empty() {
            Self::Offer { len, send, can_put }
        } else {
            Self::Granted(Box::new(offer))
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
