//! Addresses as numbers, since one shape may span many allocations.

use std::ptr;

/// An address whose provenance has been exposed. Arithmetic on it wraps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address(pub(crate) usize);

impl Address {
    #[inline(always)]
    pub(crate) fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    #[inline(always)]
    pub(crate) fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }
}
