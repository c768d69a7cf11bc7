//! Stands in for the lock's `sync` module.

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr};

#[allow(non_snake_case)]
pub(crate) mod Ordering {
    pub(crate) use loom::sync::atomic::Ordering::{Acquire, Relaxed};

    pub(crate) use super::super::PUBLISH as Release;
}

pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// With a heavy fence on the other side, this is what the kernel promises.
pub(crate) fn light_fence() {
    loom::sync::atomic::fence(super::FENCE);
}

loom::thread_local!(pub(crate) static THREAD: std::cell::Cell<usize> = 0.into());

pub(crate) fn thread_id() -> usize {
    THREAD.with(std::cell::Cell::get)
}
