//! Keeping a buffer while the engine points into it.

use std::mem::{ManuallyDrop, MaybeUninit};

/// Holds a buffer whose data the engine is using.
///
/// Moving a `Box` or `&mut` asserts that nothing else points into it. Inside a `MaybeUninit` it
/// asserts nothing.
pub(crate) struct Loan<B>(MaybeUninit<B>);

impl<B> Loan<B> {
    #[inline]
    pub(crate) fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut B {
        // SAFETY: a `Loan` is initialised for its whole life.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline]
    pub(crate) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and `ManuallyDrop` keeps it from being dropped again.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Loan<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and not used after this.
        unsafe { self.0.assume_init_drop() }
    }
}
