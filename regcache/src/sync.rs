//! Locking without regard to poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The only foreign code that runs under one of our locks is the registrar, and that lock protects
/// no data. A panic there must not disable the cache.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
