//! The pointers that C passes in.
//!
//! A [`Ptr`] comes only from the arguments of an exported function, and so carries the promise that
//! the standard demands of its caller: a pointer is null, or valid for as many elements and for as
//! long as that function's definition says. Its methods catch null and rely on the rest.

use std::cell::Cell;
use std::ffi::CStr;

use crate::abi::*;
use crate::error::{Result, ensure, error};

/// A `T *` or a `T[]`. It lends cells, since arguments may alias.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    #[inline]
    pub(crate) fn optional<'call>(self) -> Option<&'call Cell<T>> {
        // SAFETY: the C caller promises that it is null or valid; a `Cell` has the layout of `T`.
        unsafe { self.0.cast::<Cell<T>>().as_ref() }
    }

    #[inline]
    pub(crate) fn cell<'call>(self) -> Result<&'call Cell<T>> {
        self.optional().ok_or_else(|| error!(MPI_ERR_ARG, "a pointer argument is null"))
    }

    #[inline]
    pub(crate) fn get(self) -> Result<T> {
        self.cell().map(Cell::get)
    }

    #[inline]
    pub(crate) fn set(self, value: T) -> Result<()> {
        self.cell().map(|cell| cell.set(value))
    }

    /// Stores `value` unless the pointer is null.
    #[inline]
    pub(crate) fn set_unless_null(self, value: T) {
        if let Some(cell) = self.optional() {
            cell.set(value);
        }
    }

    /// The array, given the length that the function's definition gives it.
    #[inline]
    pub(crate) fn array<'call>(self, len: impl Into<i64>) -> Result<&'call [Cell<T>]> {
        let len = len.into();
        match usize::try_from(len).ok().filter(|&len| len <= isize::MAX as usize / size_of::<T>()) {
            None => Err(error!(MPI_ERR_COUNT, "an array cannot have {len} elements")),
            Some(0) => Ok(&[]),
            Some(len) => {
                self.cell()?;
                // SAFETY: it is not null, and the C caller promises that many elements.
                Ok(unsafe { std::slice::from_raw_parts(self.0.cast(), len) })
            }
        }
    }

    /// Stores as many of `values` as fit an array of `room` elements.
    pub(crate) fn store(self, room: c_int, values: impl Iterator<Item = T>) -> Result<()> {
        ensure!(room >= 0, MPI_ERR_ARG, "an array cannot have {room} elements");
        values.zip(0..room as usize).try_for_each(|(value, at)| self.at(at).set(value))
    }

    /// For comparing it with the standard's sentinels.
    pub(crate) fn address(self) -> Address {
        Address::of(self.0)
    }

    /// An element of an array that may be absent, as with `MPI_STATUSES_IGNORE`.
    #[inline]
    pub(crate) fn at(self, index: usize) -> Self {
        if self.0.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }
}

impl Ptr<u8> {
    /// Writes what fits of `text`, and a terminator, in `room` bytes. Returns the length written.
    pub(crate) fn write_text(self, text: &[u8], room: c_int) -> Result<c_int> {
        let cells = self.array(room.min(text.len() as c_int + 1))?;
        let Some((terminator, cells)) = cells.split_last() else { return Ok(0) };
        cells.iter().zip(text).for_each(|(cell, &byte)| cell.set(byte));
        terminator.set(0);
        Ok(cells.len() as c_int)
    }

    pub(crate) fn read_text<'call>(self) -> Result<&'call [u8]> {
        // SAFETY: it is not null, and the C caller promises a terminated string.
        self.cell().map(|_| unsafe { CStr::from_ptr(self.0.cast()) }.to_bytes())
    }

    /// An object's name: as much as `MPI_MAX_OBJECT_NAME` allows, without spaces at the end.
    pub(crate) fn read_name(self) -> Result<Vec<u8>> {
        let text = self.read_text()?;
        Ok(text[..text.len().min(MPI_MAX_OBJECT_NAME as usize - 1)].trim_ascii_end().to_vec())
    }
}

impl Address {
    /// For a parameter that the standard declares as `void *` and defines as a `T *`.
    pub(crate) fn cast<T>(self) -> Ptr<T> {
        Ptr(self.as_ptr().cast())
    }
}

impl Ptr<MPI_Status> {
    /// Stores `status` unless the caller ignores it. The error field stays as it is: the standard
    /// lets only `MPI_ERR_IN_STATUS` and empty statuses touch it.
    #[inline]
    pub(crate) fn fill(self, status: impl FnOnce() -> MPI_Status) {
        if let Some(out) = self.optional() {
            out.set(MPI_Status { error: out.get().error, ..status() });
        }
    }
}
