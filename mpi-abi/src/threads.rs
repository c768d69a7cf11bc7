//! Whether the library has to lock, and how it does.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use parking_lot::ReentrantMutex;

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

/// A value that threads take turns with. Without threads it takes no lock, whose atomic
/// instructions would cost a short collective dearly, since they wait for the store that sends the
/// message.
pub(crate) struct Serial<T> {
    turn: ReentrantMutex<()>,
    value: RefCell<T>,
}

// SAFETY: the cell is used under the lock, unless the C caller keeps threads apart.
unsafe impl<T> Sync for Serial<T> {}

impl<T> Serial<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { turn: ReentrantMutex::new(()), value: value.into() }
    }

    /// Waits for any other thread that is using it. `None` if this thread is.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _turn = is_threaded().then(|| self.turn.lock());
        Some(work(&mut *self.value.try_borrow_mut().ok()?))
    }

    /// The same, but `None` if any thread is.
    pub(crate) fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.turn.try_lock().and_then(|_turn| self.with(work))
    }
}
