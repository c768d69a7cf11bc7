//! Whether the library has to lock, and how it does.

use std::cell::UnsafeCell;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Acquire, Relaxed, Release},
};
use std::sync::{Mutex, MutexGuard, PoisonError};

static THREADED: AtomicBool = AtomicBool::new(false);

/// Whether several threads may be in the library at once. It is set before any can be.
#[inline(always)]
pub(crate) fn is_threaded() -> bool {
    THREADED.load(Relaxed)
}

/// Only `MPI_Init` calls this.
pub(crate) fn set_threaded(threaded: bool) {
    THREADED.store(threaded, Relaxed);
}

/// Locks `mutex`. A panic under it has been reported as an error, and the program chose to go on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value that the standard has only one thread use at a time. A mutex would cost a short
/// collective dearly, since its atomic instructions wait for the store that sends the message.
pub(crate) struct Serial<T> {
    is_in_use: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the C caller keeps threads from using it at once, as the standard asks.
unsafe impl<T> Sync for Serial<T> {}

impl<T> Serial<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { is_in_use: false.into(), value: value.into() }
    }

    /// `None` if it is in use: always if by this thread, and nearly always if by another.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        struct Leave<'a>(&'a AtomicBool);
        impl Drop for Leave<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.store(false, Release);
            }
        }
        if self.is_in_use.load(Acquire) {
            return None;
        }
        self.is_in_use.store(true, Relaxed);
        let _leave = Leave(&self.is_in_use);
        // SAFETY: the flag shows that this thread is not using it, and no other may.
        Some(work(unsafe { &mut *self.value.get() }))
    }
}
