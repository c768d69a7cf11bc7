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

    /// The memory of `slice`, which must stay borrowed while the result is in use.
    pub(crate) fn of<T: bytemuck::Pod>(slice: &mut [T]) -> Self {
        Self(Shape::run(Address::of(slice.as_mut_ptr()).0, size_of_val(slice)))
    }

    /// The parts one after another, as one message.
    pub(crate) fn joined(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        Ok(Self(Shape::joined(parts.into_iter().map(|part| part.0))?))
    }

    /// The message's length in bytes.
    pub(crate) fn len(&self) -> usize {
        self.0.packed_len()
    }

    /// Where the message's first byte is.
    pub(crate) fn first(&self) -> Option<Address> {
        self.0.first().map(Address)
    }

    /// The start, if the message is a single run.
    pub(super) fn contiguous(&self) -> Option<Address> {
        self.0.contiguous().map(Address)
    }

    /// The message as a `pml` buffer, if it is a single run.
    pub(crate) fn as_raw(&self) -> Option<Raw> {
        // SAFETY: whoever made this keeps its memory valid. That is the C caller's, who answers
        // for what it sends being initialised, or the library's own, which starts as zeros and is
        // written only from messages, from the caller's data and with whole values of operations.
        self.contiguous().map(|start| unsafe { Raw::new(start.as_ptr(), self.len()) })
    }
}
