//! A slot, and the counted references to the entry in it.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{mem, process};

use super::pool::{Pool, SlotId};
use crate::Registrar;
use crate::entry::Entry;
use crate::key::CacheKey;
use crate::span::SharedSpan;
use crate::sync::AtomicU64;

// A slot's state counts its references, and the lock-free hits that `CacheRef` has yet to
// collect. The top bit of each count means that it must grow no further.
const REFS: u64 = (1 << 47) - 1;
pub(super) const REFS_FULL: u64 = 1 << 46;
pub(super) const HIT: u64 = 1 << 47;
const HITS: u64 = 0xffff * HIT;
pub(super) const HITS_FULL: u64 = 1 << 62;
/// Lock-free look-ups may add references. Set only while a `CacheRef` holds one.
pub(super) const CACHED: u64 = 1 << 63;

/// With a registration the size of a pointer, all that a hit touches fills one cache line.
#[repr(C, align(64))]
pub(super) struct Slot<R: Registrar> {
    pub(super) state: AtomicU64,
    /// The clock at the last use.
    pub(super) used: AtomicU64,
    // The key. It changes only while there is no reference, but look-ups read it before they have
    // one.
    pub(super) span: SharedSpan,
    pub(super) class: AtomicU64,
    pub(super) id: AtomicU64,
    // Filled while there is a reference, and touched by nobody else.
    entry: UnsafeCell<MaybeUninit<Entry<R>>>,
}

impl<R: Registrar> Slot<R> {
    pub(super) fn vacant() -> Self {
        Self {
            state: AtomicU64::new(0),
            used: AtomicU64::new(0),
            span: SharedSpan::default(),
            class: AtomicU64::new(0),
            id: AtomicU64::new(0),
            entry: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    /// Whether a hit is worth trying. Until there is a reference, the answer may be out of date.
    #[inline(always)]
    pub(super) fn may_serve(&self, need: &CacheKey) -> bool {
        self.serves(need) && self.state.load(Relaxed) & CACHED != 0
    }

    #[inline(always)]
    pub(super) fn serves(&self, need: &CacheKey) -> bool {
        need.accepts(self.span.load(), self.class.load(Relaxed), self.id.load(Relaxed))
    }
}

/// The pool that a cached entry's slot came from, and its place there. It keeps the slot allocated.
pub(crate) struct Origin<R: Registrar> {
    pub(super) pool: Arc<Pool<R>>,
    pub(super) slot_id: SlotId,
}

/// A counted reference to an entry in a slot.
pub(crate) struct Ref<R: Registrar>(pub(super) NonNull<Slot<R>>);

// SAFETY: As for `Arc`: any holder may read the entry, and the last one drops it.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Send for Ref<R> {}
// SAFETY: As above.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Sync for Ref<R> {}

impl<R: Registrar> Ref<R> {
    /// An entry that no look-up will find.
    pub(crate) fn uncached(entry: Entry<R>) -> Self {
        let slot = NonNull::from(Box::leak(Box::new(Slot::vacant())));
        // SAFETY: The slot is a new box.
        unsafe { Self::fill(slot, entry, None) }
    }

    /// # Safety
    ///
    /// `slot` must be vacant and the caller's alone to fill: the one at `origin`, or else a box.
    pub(super) unsafe fn fill(
        slot: NonNull<Slot<R>>,
        mut entry: Entry<R>,
        origin: Option<Origin<R>>,
    ) -> Self {
        entry.details.origin = origin;
        // SAFETY: Others read only the atomic fields of a slot that is not `CACHED`.
        unsafe {
            (*slot.as_ref().entry.get()).write(entry);
            slot.as_ref().state.store(1, Relaxed);
        }
        Self(slot)
    }

    /// Moves the entry and its counts to `slot`, which is at `slot_id` in the same pool.
    ///
    /// # Safety
    ///
    /// This is the only reference, and its slot is not `CACHED`. `slot` is as for
    /// [`fill`](Self::fill).
    pub(super) unsafe fn relocate(&mut self, slot: &Slot<R>, slot_id: SlotId) {
        // Pairs with the subtraction in `drop`: every other holder has finished with the entry.
        slot.state.store(self.slot().state.swap(0, Acquire), Relaxed);
        // SAFETY: Nobody else can reach either entry, and the old one is not used again.
        let entry =
            unsafe { (*slot.entry.get()).write((*self.slot().entry.get()).assume_init_read()) };
        if let Some(origin) = &mut entry.details.origin {
            origin.pool.give_back(mem::replace(&mut origin.slot_id, slot_id));
        }
        self.0 = slot.into();
    }

    #[inline]
    pub(super) fn slot(&self) -> &Slot<R> {
        // SAFETY: This reference keeps the slot allocated.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    ///
    /// The last reference to `slot` must just have been given up by the caller.
    #[cold]
    unsafe fn vacate(slot: NonNull<Slot<R>>) {
        // SAFETY: Nobody else has a reference or can get one, and the entry is read out once.
        let mut entry = unsafe { (*slot.as_ref().entry.get()).assume_init_read() };
        match entry.details.origin.take() {
            Some(Origin { pool, slot_id }) if entry.details.process.is_current() => {
                pool.give_back(slot_id)
            }
            // A fork may have copied the pool locked, or half changed.
            Some(origin) => mem::forget(origin),
            // SAFETY: It came from a box, and the look-up table points only into the pool.
            None => drop(unsafe { Box::from_raw(slot.as_ptr()) }),
        }
    }
}

impl<R: Registrar> Deref for Ref<R> {
    type Target = Entry<R>;

    #[inline]
    fn deref(&self) -> &Entry<R> {
        // SAFETY: The entry is filled, and unchanged, while there is a reference.
        unsafe { (*self.slot().entry.get()).assume_init_ref() }
    }
}

impl<R: Registrar> Clone for Ref<R> {
    #[inline]
    fn clone(&self) -> Self {
        // Only leaking references for days gets here. `Arc` aborts too.
        if self.slot().state.fetch_add(1, Relaxed) & REFS_FULL != 0 {
            process::abort();
        }
        Self(self.0)
    }
}

impl<R: Registrar> Drop for Ref<R> {
    #[inline]
    fn drop(&mut self) {
        // Orders every holder's use of the entry before the last holder's drop of it.
        if self.slot().state.fetch_sub(1, AcqRel) & REFS == 1 {
            // SAFETY: That was the last reference.
            unsafe { Self::vacate(self.0) }
        }
    }
}

/// The cache's own reference to an entry. While it exists, lock-free look-ups may add others.
pub(crate) struct CacheRef<R: Registrar>(pub(super) Ref<R>);

impl<R: Registrar> CacheRef<R> {
    pub(crate) fn share(&self) -> Ref<R> {
        self.0.clone()
    }

    /// How many references there are besides this one.
    pub(crate) fn others(&self) -> u64 {
        (self.state().load(Relaxed) & REFS) - 1
    }

    pub(crate) fn used(&self) -> u64 {
        self.0.slot().used.load(Relaxed)
    }

    /// Returns the lock-free hits since the last call.
    pub(crate) fn collect_hits(&self) -> u64 {
        (self.state().fetch_and(!HITS, Relaxed) & HITS) / HIT
    }

    /// Stops lock-free look-ups from finding the entry.
    pub(crate) fn close(&self) {
        self.state().fetch_and(!CACHED, Relaxed);
    }

    /// Closes the entry if there is no other reference, and says whether it did.
    pub(crate) fn close_if_idle(&self) -> bool {
        let close = |state| (state & REFS == 1).then_some(state & !CACHED);
        self.state().fetch_update(Relaxed, Relaxed, close).is_ok()
    }

    fn state(&self) -> &AtomicU64 {
        &self.0.slot().state
    }
}

impl<R: Registrar> Drop for CacheRef<R> {
    fn drop(&mut self) {
        self.close();
    }
}
