//! Memory that the cache allocates, and so never has to watch.

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fmt, slice};

use crate::cache::Shared;
use crate::span::Span;
use crate::{Access, Error, Guard, Registrar};

/// Whole zeroed pages from the global allocator, where memory debuggers can see them.
pub(crate) struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: It owns its bytes like a `Box<[u8]>`, and gives no access to them.
unsafe impl Send for Allocation {}
// SAFETY: As above.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len.max(1), rustix::param::page_size());
        let layout = layout.ok()?.pad_to_align();
        // SAFETY: The layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, layout })
    }

    pub(crate) fn span(&self) -> Span {
        Span::saturating(self.start.as_ptr().expose_provenance(), self.layout.size())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Page-aligned bytes that stay registered for life, from [`Cache::alloc`](crate::Cache::alloc).
///
/// Looking up any part of them, with no more than their rights, hits without a system call.
/// Dropping the buffer invalidates it; the memory is freed once its last guard is gone too.
pub struct Buffer<R: Registrar> {
    start: NonNull<u8>,
    len: usize,
    guard: Guard<R>,
    cache: Weak<Shared<R>>,
}

// SAFETY: The pointer stands for a `Box<[u8]>`; the other fields are `Send` under these bounds.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Send for Buffer<R> {}
// SAFETY: As above, for `Sync`.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Sync for Buffer<R> {}

impl<R: Registrar> Buffer<R> {
    pub(crate) fn new(
        cache: &Arc<Shared<R>>,
        len: usize,
        access: Access,
        argument: &R::Argument,
    ) -> Result<Self, Error<R::Error>> {
        let allocation = Allocation::new(len).ok_or(Error::OutOfMemory { len })?;
        let start = allocation.start;
        // The guard's entry takes the allocation over, and so keeps `start` valid.
        let guard = cache.register_owned(allocation, access, argument)?;
        Ok(Self { start, len, guard, cache: Arc::downgrade(cache) })
    }

    /// The buffer's registration.
    ///
    /// In a forked child it still refers to the parent's pages: look the buffer up instead.
    pub fn guard(&self) -> &Guard<R> {
        &self.guard
    }
}

impl<R: Registrar> Deref for Buffer<R> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: The guard keeps these initialised bytes alive, and only this buffer lends them.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<R: Registrar> DerefMut for Buffer<R> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<R: Registrar> AsRef<[u8]> for Buffer<R> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<R: Registrar> AsMut<[u8]> for Buffer<R> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<R: Registrar> Drop for Buffer<R> {
    fn drop(&mut self) {
        if let Some(cache) = self.cache.upgrade() {
            cache.invalidate(self.guard.0.details.span, |_| true);
        }
    }
}

impl<R: Registrar> fmt::Debug for Buffer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("guard", &self.guard).finish()
    }
}
