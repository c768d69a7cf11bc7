//! Keeping a value while the worker points into it.

use std::ptr::NonNull;

/// A box that asserts nothing when it is moved. Moving a `Box` asserts that nothing else points
/// into it.
#[derive(Debug)]
pub(crate) struct Pinned<T: ?Sized>(NonNull<T>);

// SAFETY: it owns its value, as a box does.
unsafe impl<T: Send + ?Sized> Send for Pinned<T> {}
// SAFETY: as above.
unsafe impl<T: Sync + ?Sized> Sync for Pinned<T> {}

impl<T: ?Sized> Pinned<T> {
    pub(crate) fn new(value: Box<T>) -> Self {
        Self(NonNull::from(Box::leak(value)))
    }

    pub(crate) fn get(&self) -> &T {
        // SAFETY: the value lives as long as `self`.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }

    pub(crate) fn into_box(self) -> Box<T> {
        // SAFETY: it came from a box, which `Drop` is kept from making again.
        unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<T: Send + 'static> Pinned<T> {
    /// The same value, which can now only be dropped.
    pub(crate) fn erase(self) -> Pinned<dyn Send> {
        Pinned(std::mem::ManuallyDrop::new(self).0)
    }
}

impl<T: ?Sized> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is not used after this.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
