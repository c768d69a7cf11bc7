//! Stands in for the crate's `sync` module, with loom's types and orderings that a test can weaken.

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

pub(crate) use loom::sync::Mutex;
use loom::sync::MutexGuard;
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicUsize};

#[derive(Clone, Copy)]
pub(crate) enum Weakening {
    None,
    NoAcquire,
    NoRelease,
}

thread_local! {
    /// Loom runs all the threads of a model on the test's own thread, so they share this.
    pub(crate) static WEAKENING: Cell<Weakening> = const { Cell::new(Weakening::None) };
}

fn weaken(ordering: Ordering) -> Ordering {
    match (WEAKENING.get(), ordering) {
        (Weakening::NoAcquire, Acquire) | (Weakening::NoRelease, Release) => Relaxed,
        (Weakening::NoAcquire, AcqRel) => Release,
        (Weakening::NoRelease, AcqRel) => Acquire,
        _ => ordering,
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub(crate) struct AtomicPtr<T>(loom::sync::atomic::AtomicPtr<T>);

impl<T> Default for AtomicPtr<T> {
    fn default() -> Self {
        Self(loom::sync::atomic::AtomicPtr::default())
    }
}

impl<T> AtomicPtr<T> {
    pub(crate) fn load(&self, ordering: Ordering) -> *mut T {
        self.0.load(weaken(ordering))
    }

    pub(crate) fn store(&self, pointer: *mut T, ordering: Ordering) {
        self.0.store(pointer, weaken(ordering));
    }
}

/// The type of a slot's state, and of the count of false hits.
pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64);

macro_rules! forward {
    ($($method:ident($($value:ident)?) -> $result:ty;)+) => {$(
        pub(crate) fn $method(&self, $($value: u64,)? ordering: Ordering) -> $result {
            self.0.$method($($value,)? weaken(ordering))
        }
    )+};
}

impl AtomicU64 {
    pub(crate) fn new(value: u64) -> Self {
        Self(value.into())
    }

    forward! {
        load() -> u64;
        store(value) -> ();
        swap(value) -> u64;
        fetch_add(value) -> u64;
        fetch_sub(value) -> u64;
        fetch_and(value) -> u64;
        fetch_or(value) -> u64;
    }

    pub(crate) fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        self.0.fetch_update(weaken(set), weaken(fetch), update)
    }
}
