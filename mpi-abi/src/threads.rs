//! Whether the library has to lock, and how it does.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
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
