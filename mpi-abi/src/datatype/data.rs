//! The memory of one message.

use convertor::{Layout, Shape};
use pml::Raw;

use crate::abi::Address;
use crate::error::Result;

/// Runs of bytes on the host or on a device, in message order. Whoever makes one keeps that memory
/// valid while it is in use.
#[derive(Debug, Clone, Default)]
pub(crate) struct Data(pub(super) Shape);

impl Data {
    pub(crate) const EMPTY: Self = Self(Shape::EMPTY);

    /// `count` elements of `layout` from `address` on.
    #[inline]
    pub(crate) fn new(layout: &Layout, address: Address, count: usize) -> Result<Self> {
        Ok(Self(layout.at(address.0, count)?))
    }

    /// The parts one after another.
    pub(crate) fn joined(parts: Vec<Self>) -> Result<Self> {
        Ok(Self(Shape::joined(parts.into_iter().map(|part| part.0))?))
    }

    /// The message's length in bytes.
    pub(crate) fn len(&self) -> usize {
        self.0.packed_len()
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.0
    }

    /// The message as a buffer of a collective.
    pub(crate) fn into_collective(self) -> coll::Raw {
        // SAFETY: as in `as_raw`. An address's provenance is exposed.
        unsafe { coll::Raw::scattered(self.0) }
    }

    /// The start, if the message is a single run.
    pub(super) fn contiguous(&self) -> Option<Address> {
        self.0.contiguous().map(Address)
    }

    /// The message as a `pml` buffer, if it is a single run.
    pub(crate) fn as_raw(&self) -> Option<Raw> {
        // SAFETY: whoever made this keeps its memory valid. That is the C caller's, who answers
        // for what it sends being initialised.
        self.contiguous().map(|start| unsafe { Raw::new(start.as_ptr(), self.len()) })
    }
}
