//! Buffers given by address.

use super::{Buf, Place, Readable, Stable, Writable};

/// A buffer given by its address, for foreign interfaces and device memory. It works wherever a
/// slice or a `Vec` does, but nothing checks that it outlives its operation.
#[derive(Debug, Clone, Copy)]
pub struct Raw(Buf);

// SAFETY: a shared `Raw` only gives out copies of the address.
unsafe impl Sync for Raw {}

impl Raw {
    /// The `len` bytes at `address`, in host or device memory. Each operation asks the driver
    /// which, if the program has started one.
    ///
    /// # Safety
    ///
    /// From the start of each operation on this value until it completes, the bytes stay
    /// allocated and nothing else writes them; during a receive, nothing else reads them either.
    /// Receives may overlap each other, which leaves unspecified what the shared bytes hold.
    /// An operation whose request is dropped or forgotten may last until the worker is closed.
    /// Work that a device does on the bytes must have finished before the operation starts.
    #[inline]
    pub unsafe fn new(address: *mut u8, len: usize) -> Self {
        Self(if len == 0 { Buf::EMPTY } else { Buf { len, place: Place::Unknown(address) } })
    }

    /// The `len` bytes at `address`, known to be in host memory.
    ///
    /// # Safety
    ///
    /// As for [`Raw::new`].
    #[inline]
    pub unsafe fn host(address: *mut u8, len: usize) -> Self {
        Self(if len == 0 { Buf::EMPTY } else { Buf::host(address, len) })
    }
}

// SAFETY: whoever made the value promised it.
unsafe impl Readable for Raw {
    #[inline]
    fn readable(&self) -> Buf {
        self.0
    }
}

// SAFETY: whoever made the value promised it.
unsafe impl Writable for Raw {
    #[inline]
    fn writable(&mut self) -> Buf {
        self.0
    }
}

// SAFETY: the value holds only the address.
unsafe impl Stable for Raw {}
