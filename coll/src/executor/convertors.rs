//! The convertors through which messages reach what is not plain bytes.

use std::ptr::with_exposed_provenance_mut;

use pml::{ConvertError, Pack, Raw, RawShape, Unpack};

use super::memory::combine;
use crate::op::Erased;
use crate::schedule::Side;

/// Some of the packed bytes of a buffer with gaps.
pub(super) struct Window {
    pub(super) shape: RawShape,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Window {
    /// The bytes of a device's buffer that has no gaps, which the worker can move itself.
    ///
    /// # Safety
    ///
    /// As for [`Raw::new`].
    pub(super) unsafe fn as_raw(&self) -> Option<Raw> {
        let address = self.shape.shape().contiguous()? + self.start;
        // SAFETY: as the caller promises.
        Some(unsafe { Raw::new(with_exposed_provenance_mut(address), self.len) })
    }
}

impl Pack for Window {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        Ok(self.shape.read(self.start + offset, out)?)
    }
}

impl Unpack for Window {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        Ok(self.shape.write(self.start + offset, data)?)
    }

    fn takes_any_order(&self) -> bool {
        true
    }
}

/// Reduces a message straight from the transport's buffers, which saves storing it first.
pub(super) struct Reducer {
    operator: Erased,
    side: Side,
    element: usize,
    /// The addresses of the other operand and of the result.
    held: usize,
    into: usize,
    len: usize,
    /// The start of an element that a piece has cut through.
    partial: Vec<u8>,
}

impl Reducer {
    /// # Safety
    ///
    /// While it takes a message, `held` and `into` are as [`Erased::combine`] asks of an operand
    /// and the result of `len` bytes, and `element` is the operator's.
    pub(super) unsafe fn new(
        (operator, element): (Erased, usize),
        side: Side,
        (held, into): (*mut u8, *mut u8),
        len: usize,
    ) -> Self {
        let (held, into) = (held.expose_provenance(), into.expose_provenance());
        Self { operator, side, element, held, into, len, partial: Vec::new() }
    }

    /// `elements` are whole, and start at `offset` in the message.
    fn reduce(&self, offset: usize, elements: &[u8]) -> Result<(), String> {
        assert!(offset + elements.len() <= self.len);
        let at = |address: usize| with_exposed_provenance_mut::<u8>(address + offset);
        let operands = self.side.order(elements.as_ptr(), at(self.held).cast_const());
        // SAFETY: the elements lie within what its maker vouched for.
        unsafe { combine(self.operator, operands, at(self.into), elements.len()) }
    }
}

impl Unpack for Reducer {
    fn capacity(&self) -> usize {
        self.len
    }

    fn reads_straight_through(&self) -> bool {
        true
    }

    fn unpack(&mut self, mut offset: usize, mut data: &[u8]) -> Result<(), ConvertError> {
        if !self.partial.is_empty() {
            let (rest, others) = data.split_at(data.len().min(self.element - self.partial.len()));
            self.partial.extend_from_slice(rest);
            if self.partial.len() < self.element {
                return Ok(());
            }
            (offset, data) = (offset + rest.len(), others);
            self.reduce(offset - self.element, &self.partial)?;
            self.partial.clear();
        }
        let (whole, cut) = data.split_at(data.len() - data.len() % self.element);
        self.partial.extend_from_slice(cut);
        if whole.is_empty() { Ok(()) } else { Ok(self.reduce(offset, whole)?) }
    }
}
