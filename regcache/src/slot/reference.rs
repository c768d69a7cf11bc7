//! Reference-counted entries that a hit can reach without a lock.
//!
//! A [`Ref`] is an `Arc` whose memory stays a slot, filled or not, while its [`Shortcuts`] exist. A
//! shortcut can therefore be followed however old it is: it leads to some slot, which is checked.
//! A hit costs one atomic read-modify-write, and its release another.

mod pool;
mod shortcuts;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{mem, process};

use self::pool::{Pool, Spot};
pub(crate) use self::shortcuts::Shortcuts;
use crate::Registrar;
use crate::entry::Entry;
use crate::key::Key;
use crate::span::SharedSpan;

// A slot's state counts its references, and the hits through shortcuts that `Listing` has yet to
// collect. The top bit of each count means that it must grow no further.
const REFS: u64 = (1 << 47) - 1;
const REFS_FULL: u64 = 1 << 46;
const HIT: u64 = 1 << 47;
const HITS: u64 = 0xffff * HIT;
const HITS_FULL: u64 = 1 << 62;
/// Shortcuts may add references. Set only while a `Listing` holds one.
const LISTED: u64 = 1 << 63;

/// With a registration the size of a pointer, all that a hit touches fills one cache line.
#[repr(C, align(64))]
struct Slot<R: Registrar> {
    state: AtomicU64,
    /// The clock at the last use.
    used: AtomicU64,
    // The key. It changes only while there is no reference, but is read by those who have none.
    span: SharedSpan,
    class: AtomicU64,
    id: AtomicU64,
    // Filled while there is a reference, and touched by nobody else.
    entry: UnsafeCell<MaybeUninit<Entry<R>>>,
}

impl<R: Registrar> Slot<R> {
    fn vacant() -> Self {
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
    fn offers(&self, need: &Key) -> bool {
        self.serves(need) && self.state.load(Relaxed) & LISTED != 0
    }

    #[inline(always)]
    fn serves(&self, need: &Key) -> bool {
        need.accepts(self.span.load(), self.class.load(Relaxed), self.id.load(Relaxed))
    }
}

/// Where a listed slot came from. It keeps the slot allocated.
pub(crate) struct Home<R: Registrar> {
    pool: Arc<Pool<R>>,
    spot: Spot,
}

/// A counted reference to an entry in a slot.
pub(crate) struct Ref<R: Registrar>(NonNull<Slot<R>>);

// SAFETY: As for `Arc`: any holder may read the entry, and the last one drops it.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Send for Ref<R> {}
// SAFETY: As above.
unsafe impl<R: Registrar<Registration: Send + Sync> + Send + Sync> Sync for Ref<R> {}

impl<R: Registrar> Ref<R> {
    /// An entry that no shortcut will lead to.
    pub(crate) fn unlisted(entry: Entry<R>) -> Self {
        let slot = NonNull::from(Box::leak(Box::new(Slot::vacant())));
        // SAFETY: The slot is a new box.
        unsafe { Self::fill(slot, entry, None) }
    }

    /// # Safety
    ///
    /// `slot` must be vacant and the caller's alone to fill: the one at `home`, or else a box.
    unsafe fn fill(slot: NonNull<Slot<R>>, mut entry: Entry<R>, home: Option<Home<R>>) -> Self {
        entry.details.home = home;
        // SAFETY: Others read only the atomic fields of a slot that is not listed.
        unsafe {
            (*slot.as_ref().entry.get()).write(entry);
            slot.as_ref().state.store(1, Relaxed);
        }
        Self(slot)
    }

    /// Moves the entry and its counts to `slot`, which is at `spot` in the same pool.
    ///
    /// # Safety
    ///
    /// This is the only reference, and its slot is not listed. `slot` is as for [`fill`](Self::fill).
    unsafe fn relocate(&mut self, slot: &Slot<R>, spot: Spot) {
        // Pairs with the subtraction in `drop`: every other holder has finished with the entry.
        slot.state.store(self.slot().state.swap(0, Acquire), Relaxed);
        // SAFETY: Nobody else can reach either entry, and the old one is not used again.
        let entry =
            unsafe { (*slot.entry.get()).write((*self.slot().entry.get()).assume_init_read()) };
        if let Some(home) = &mut entry.details.home {
            home.pool.give(mem::replace(&mut home.spot, spot));
        }
        self.0 = slot.into();
    }

    #[inline]
    fn slot(&self) -> &Slot<R> {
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
        match entry.details.home.take() {
            Some(Home { pool, spot }) if entry.details.process.is_current() => pool.give(spot),
            // A fork may have copied the pool locked, or half changed.
            Some(home) => mem::forget(home),
            // SAFETY: It came from a box, and no shortcut leads to a slot without a pool.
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

/// The reference whose existence lets shortcuts add others.
pub(crate) struct Listing<R: Registrar>(Ref<R>);

impl<R: Registrar> Listing<R> {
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

    /// Returns the hits through shortcuts since the last call.
    pub(crate) fn collect_hits(&self) -> u64 {
        (self.state().fetch_and(!HITS, Relaxed) & HITS) / HIT
    }

    /// Turns shortcuts away.
    pub(crate) fn close(&self) {
        self.state().fetch_and(!LISTED, Relaxed);
    }

    /// Turns shortcuts away if there is no other reference, and says whether it did.
    pub(crate) fn close_if_idle(&self) -> bool {
        let close = |state| (state & REFS == 1).then_some(state & !LISTED);
        self.state().fetch_update(Relaxed, Relaxed, close).is_ok()
    }

    fn state(&self) -> &AtomicU64 {
        &self.0.slot().state
    }
}

impl<R: Registrar> Drop for Listing<R> {
    fn drop(&mut self) {
        self.close();
    }
}
