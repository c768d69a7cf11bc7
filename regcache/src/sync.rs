//! The atomics and the lock of the look-up table. The model tests replace this module.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{MutexGuard, PoisonError};

/// Locks `mutex` even if it is poisoned.
///
/// The only foreign code that runs under one of our locks is the registrar, and that lock protects
/// no data. A panic there must not disable the cache.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
