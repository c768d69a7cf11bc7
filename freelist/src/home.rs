//! What a pool shares with its items: the slabs, and the queue for dropped items.
//!
//! A reference count would cost every take and put an atomic operation. Instead only dropped items
//! count, upwards from zero, and the pool settles once, when it goes: it subtracts the number of
//! items that left and never came back by `put`. Until then the balance is positive after every
//! drop. From then on it is minus the number of items still alive, and whoever brings it to zero
//! frees the home.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam_queue::SegQueue;

use crate::slab::Slab;

pub(crate) struct Home<S> {
    /// The nodes of dropped items. Their header type is the pool's business.
    pub(crate) dropped: SegQueue<NonNull<u8>>,
    balance: AtomicI64,
    /// Locked only to grow. `Arc`, unlike `Box`, may move while nodes point into it.
    slabs: Mutex<Vec<Arc<Slab<S>>>>,
}

impl<S> Home<S> {
    /// Makes a home that lives until [`Home::settle`] brings its balance to zero.
    pub(crate) fn allocate() -> NonNull<Self> {
        let home =
            Home { dropped: SegQueue::new(), balance: AtomicI64::new(0), slabs: Mutex::default() };
        NonNull::from(Box::leak(Box::new(home)))
    }

    /// Keeps `slab`, at the address returned, for as long as the home lives.
    pub(crate) fn keep(&self, slab: Slab<S>) -> NonNull<Slab<S>> {
        let slab = Arc::new(slab);
        let address = NonNull::from(&*slab);
        self.slabs.lock().unwrap_or_else(PoisonError::into_inner).push(slab);
        address
    }

    /// Adds `amount` to the balance, and frees the home if that makes it zero.
    ///
    /// # Safety
    ///
    /// The caller is an item or the pool of this home, passes the amount that the module's
    /// documentation gives it, and never touches the home or its slabs again.
    pub(crate) unsafe fn settle(home: NonNull<Self>, amount: i64) {
        // SAFETY: the caller has not settled yet, so the home is alive.
        let balance = unsafe { &(*home.as_ptr()).balance };
        // Release publishes our last use of the slabs to the acquire of whoever frees them.
        if balance.fetch_add(amount, Ordering::AcqRel) + amount == 0 {
            // SAFETY: the pool and every item have settled, and `allocate` made this box.
            drop(unsafe { Box::from_raw(home.as_ptr()) });
        }
    }
}
