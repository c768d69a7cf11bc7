//! A lossy hash table from addresses to slots, which is all that a repeated hit consults.

use std::array;
use std::hint::select_unpredictable;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::{HIT, HITS_FULL, LISTED, Listing, Pool, REFS_FULL, Ref, Slot};
use crate::Registrar;
use crate::entry::Entry;
use crate::key::Key;

/// The slots that last served addresses with one hash, newest first. With a bucket for each
/// listing, about one look-up in fifty finds its shortcut pushed out, and searches under the lock.
type Bucket<R> = [AtomicPtr<Slot<R>>; 4];

/// The bits of a pointer that a slot's alignment leaves free. They hold more of the hash.
const TAG: usize = 63;

const MIN_ORDER: u32 = 7;

/// Kept off the cache lines that hits only read.
#[repr(align(128))]
struct Clock(AtomicU64);

/// Leads to the slots of one pool.
pub(crate) struct Shortcuts<R: Registrar> {
    /// Table `n` has `2^n` buckets. An outgrown table stays, since a hit may still be reading it.
    tables: [OnceLock<Box<[Bucket<R>]>>; 32],
    order: AtomicU32,
    clock: Clock,
    /// Hits that a slot counted although it had been recycled, and served nobody.
    false_hits: AtomicU64,
    pool: Arc<Pool<R>>,
}

impl<R: Registrar> Shortcuts<R> {
    pub(crate) fn new() -> Self {
        Self {
            tables: array::from_fn(|_| OnceLock::new()),
            order: AtomicU32::new(0),
            clock: Clock(AtomicU64::new(0)),
            false_hits: AtomicU64::new(0),
            pool: Arc::new(Pool::new()),
        }
    }

    /// Puts `entry` in a slot, as one of `listings` in all.
    pub(crate) fn list(&self, key: &Key, entry: Entry<R>, listings: usize) -> Listing<R> {
        let order =
            listings.next_power_of_two().ilog2().clamp(MIN_ORDER, self.tables.len() as u32 - 1);
        self.tables[order as usize]
            .get_or_init(|| (0..1_usize << order).map(|_| Bucket::default()).collect());
        self.order.fetch_max(order, Release);

        const { assert!(TAG < align_of::<Slot<R>>()) };
        let slot = self.pool.take();
        // SAFETY: The slot was just taken from the pool.
        let listing = Listing(unsafe { Ref::fill(slot, entry, Some(Arc::clone(&self.pool))) });
        let slot = listing.0.slot();
        slot.span.store(key.span);
        slot.class.store(key.class(), Relaxed);
        slot.id.store(key.id, Relaxed);
        self.stamp(slot);
        // Pairs with the update in `claim`.
        slot.state.fetch_or(LISTED, Release);
        listing
    }

    /// Has look-ups like `need` lead to `listing`, which must come from [`list`](Self::list).
    pub(crate) fn remember(&self, need: &Key, listing: &Listing<R>) {
        let pool = &listing.0.details.pool;
        assert!(pool.as_ref().is_some_and(|pool| Arc::ptr_eq(pool, &self.pool)));
        let Some((bucket, tag)) = self.bucket(need) else { return };
        let mut newer = listing.0.0.as_ptr().map_addr(|address| address | tag);
        for way in bucket {
            let older = way.load(Acquire);
            // Pairs with the load in `candidate`.
            way.store(newer, Release);
            if older.addr() & TAG == tag {
                break;
            }
            newer = older;
        }
    }

    /// Marks `listing` as used now.
    pub(crate) fn touch(&self, listing: &Listing<R>) {
        self.stamp(listing.0.slot());
    }

    /// Whether a shortcut seems to serve `need` at the moment.
    #[inline]
    pub(crate) fn promises(&self, need: &Key) -> bool {
        self.follow(need).is_some_and(|(_, slot)| slot.state.load(Relaxed) & LISTED != 0)
    }

    /// Starts to load the slot that a shortcut for `need` leads to, without waiting for it.
    #[inline]
    pub(crate) fn prefetch(&self, need: &Key) {
        if let Some(slot) = self.candidate(need) {
            prefetch(slot.as_ptr().cast());
        }
    }

    /// How many of the hits that listings have counted so far were none.
    pub(crate) fn false_hits(&self) -> u64 {
        // Pairs with the addition in `claim`, so that the listings' counts include these.
        self.false_hits.load(Acquire)
    }

    /// Takes a reference to a listed entry that serves `need`, if a shortcut leads to one.
    #[inline]
    pub(crate) fn take(&self, need: &Key) -> Option<Ref<R>> {
        self.claim(self.follow(need)?, need)
    }

    /// Takes a reference to what [`follow`](Self::follow) found, if it still serves `need`.
    #[inline]
    fn claim(&self, (pointer, slot): (NonNull<Slot<R>>, &Slot<R>), need: &Key) -> Option<Ref<R>> {
        let open = |state| state & (LISTED | HITS_FULL | REFS_FULL) == LISTED;
        let add = |state| open(state).then_some(state + HIT + 1);
        slot.state.fetch_update(Acquire, Relaxed, add).ok()?;
        let taken = Ref(pointer);
        // The slot may have been recycled since `follow` read it. Now it cannot be.
        if !slot.serves(need) {
            self.false_hits.fetch_add(1, Release);
            return None;
        }
        self.stamp(slot);
        Some(taken)
    }

    #[inline]
    fn follow(&self, need: &Key) -> Option<(NonNull<Slot<R>>, &Slot<R>)> {
        let pointer = self.candidate(need)?;
        // SAFETY: `remember` stores only slots of our pool, which keeps them allocated.
        let slot = unsafe { pointer.as_ref() };
        slot.serves(need).then_some((pointer, slot))
    }

    /// The slot that last served a need with this one's hash.
    #[inline]
    fn candidate(&self, need: &Key) -> Option<NonNull<Slot<R>>> {
        let (bucket, tag) = self.bucket(need)?;
        let ways = bucket.iter().rev().map(|way| way.load(Acquire));
        let tagged = ways.fold(ptr::null_mut(), |other, way| {
            select_unpredictable(way.addr() & TAG == tag, way, other)
        });
        NonNull::new(tagged.map_addr(|address| address & !TAG))
    }

    /// The bucket and the tag for `need`.
    #[inline]
    fn bucket(&self, need: &Key) -> Option<(&Bucket<R>, usize)> {
        /// Addresses this close are likely to be served by one registration.
        const NEAR_BITS: u32 = 12;
        /// 2^64 over the golden ratio. One round of it would cluster at some strides.
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let rest = (need.id << 32) ^ (u64::from(need.access.bits()) << 52);
        let hash = ((need.span.start as u64 >> NEAR_BITS) ^ rest).wrapping_mul(MIXER);
        let hash = (hash ^ (hash >> 32)).wrapping_mul(MIXER);

        let order = self.order.load(Acquire);
        let table = self.tables.get(order as usize)?.get()?;
        Some((table.get((hash >> (64 - order)) as usize)?, (hash >> 24) as usize & TAG))
    }

    /// Not an atomic increment: threads that race lose ticks, which only blurs the eviction order.
    #[inline]
    fn stamp(&self, slot: &Slot<R>) {
        let now = self.clock.0.load(Relaxed) + 1;
        self.clock.0.store(now, Relaxed);
        slot.used.store(now, Relaxed);
    }
}

/// Hints that the cache line at `address` will be wanted soon, where the processor takes hints.
#[inline]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: The instruction changes nothing and cannot fault.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: As above.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::entry::Ledger;
    use crate::{Access, Request};

    struct Null;

    impl Registrar for Null {
        type Registration = ();
        type Argument = ();
        type Error = ();

        fn register(&self, _: Range<usize>, _: Access, _: &()) -> Result<(), ()> {
            Ok(())
        }

        fn is_exhausted(&self, _: &()) -> bool {
            false
        }
    }

    #[test]
    fn a_slot_recycled_in_the_middle_of_a_hit_neither_serves_it_nor_counts_it() {
        let (shortcuts, ledger) = (Shortcuts::new(), Ledger::new(Null));
        let [old, new] = [1, 2].map(|at| Request::new(at, 1, Access::empty()).key().unwrap());
        let list =
            |key: &Key| shortcuts.list(key, ledger.register(key.span, key.access, &()).unwrap(), 1);
        let listing = list(&old);
        shortcuts.remember(&old, &listing);
        let found = shortcuts.follow(&old).unwrap();

        drop(listing);
        let listing = list(&new);
        assert_eq!(listing.0.0, found.0);
        let used = listing.used();
        assert!(shortcuts.claim(found, &old).is_none());
        assert_eq!(listing.collect_hits(), shortcuts.false_hits());
        assert_eq!((listing.others(), listing.used()), (0, used));
    }
}
