//! What a repeated hit consults: the slots near its hash, and a lossy table that leads to others.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::pool::{NEAR, ORDERS, Spot, index};
use super::{HIT, HITS_FULL, Home, LISTED, Listing, Pool, REFS_FULL, Ref, Slot};
use crate::Registrar;
use crate::entry::Entry;
use crate::key::Key;

/// The slots that last served addresses with one hash, newest first. There is a bucket for each
/// listing. A look-up whose shortcut has been pushed out searches under the lock.
type Bucket<R> = [AtomicPtr<Slot<R>>; 4];

/// The bits of a pointer that a slot's alignment leaves free. They hold more of the hash.
const TAG: usize = 63;

/// Kept off the cache lines that hits only read.
#[repr(align(128))]
struct Clock(AtomicU64);

/// Leads to the slots of one pool.
pub(crate) struct Shortcuts<R: Registrar> {
    /// Table `n` has `2^n` buckets. An outgrown table stays, since a hit may still be reading it.
    tables: [OnceLock<Box<[Bucket<R>]>>; ORDERS],
    order: AtomicU32,
    clock: Clock,
    /// Hits that a slot counted although it had been recycled, and served nobody.
    false_hits: AtomicU64,
    pool: Arc<Pool<R>>,
}

impl<R: Registrar> Shortcuts<R> {
    pub(crate) fn new() -> Self {
        Self {
            tables: [const { OnceLock::new() }; ORDERS],
            order: AtomicU32::new(0),
            clock: Clock(AtomicU64::new(0)),
            false_hits: AtomicU64::new(0),
            pool: Arc::new(Pool::new()),
        }
    }

    /// Puts `entry` in a slot.
    pub(crate) fn list(&self, key: &Key, entry: Entry<R>) -> Listing<R> {
        let (slot, spot) = self.take_slot(key);
        let home = Home { pool: Arc::clone(&self.pool), spot };
        // SAFETY: The slot was just taken from the pool.
        let listing = Listing(unsafe { Ref::fill(slot.into(), entry, Some(home)) });
        self.open(slot, key);
        listing
    }

    /// Moves an idle listing out of a chunk that the pool has outgrown, where no hash points.
    pub(crate) fn rehouse(&self, key: &Key, listing: &mut Listing<R>) {
        if self.pool.is_outgrown(self.home_of(listing).spot) && listing.close_if_idle() {
            let (slot, spot) = self.take_slot(key);
            // SAFETY: It was closed with no other reference, and the slot was just taken.
            unsafe { listing.0.relocate(slot, spot) };
            self.open(slot, key);
        }
    }

    /// When the pool grows the table starts afresh, so that every listing is searched for once
    /// more, and rehoused.
    fn take_slot(&self, key: &Key) -> (&Slot<R>, Spot) {
        const { assert!(TAG < align_of::<Slot<R>>()) };
        let (slot, spot) = self.pool.take(hash(key));
        let order = spot.order() - 1;
        let (table, mut buckets) = (&self.tables[order as usize], Vec::new());
        // Without memory the old table goes on serving, and more look-ups search.
        if table.get().is_some() || buckets.try_reserve_exact(1 << order).is_ok() {
            table.get_or_init(|| {
                buckets.resize_with(1 << order, Bucket::default);
                buckets.into_boxed_slice()
            });
            self.order.fetch_max(order, Release);
        }
        (slot, spot)
    }

    fn home_of<'a>(&self, listing: &'a Listing<R>) -> &'a Home<R> {
        let home = listing.0.details.home.as_ref();
        home.filter(|home| Arc::ptr_eq(&home.pool, &self.pool)).expect("it was listed here")
    }

    fn open(&self, slot: &Slot<R>, key: &Key) {
        slot.span.store(key.span);
        slot.class.store(key.class(), Relaxed);
        slot.id.store(key.id, Relaxed);
        self.stamp(slot);
        // Pairs with the update in `claim`.
        slot.state.fetch_or(LISTED, Release);
    }

    /// Has look-ups like `need` lead to `listing`, which must come from [`list`](Self::list).
    pub(crate) fn remember(&self, need: &Key, listing: &Listing<R>) {
        self.home_of(listing);
        let Some((bucket, tag)) = self.bucket(hash(need)) else { return };
        let newest = listing.0.0.as_ptr().map_addr(|address| address | tag);
        let mut newer = newest;
        for way in bucket {
            let older = way.load(Acquire);
            // Pairs with the loads of a `Lead`.
            way.store(newer, Release);
            if older == newest {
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
    pub(crate) fn promises(&self, need: &Key) -> bool {
        self.lead(need).is_some_and(|lead| lead.follow(need).is_some())
    }

    /// How many of the hits that listings have counted so far were none.
    pub(crate) fn false_hits(&self) -> u64 {
        // Pairs with the addition in `claim`, so that the listings' counts include these.
        self.false_hits.load(Acquire)
    }

    /// Takes a reference to a listed entry that serves `need`, if a shortcut leads to one.
    #[inline(always)]
    pub(crate) fn take(&self, need: &Key) -> Option<Ref<R>> {
        let lead = self.lead(need)?;
        lead.prefetch();
        lead.take(need)
    }

    /// The first half of [`take`](Self::take), which reads no slot and no bucket.
    #[inline(always)]
    pub(crate) fn lead(&self, need: &Key) -> Option<Lead<'_, R>> {
        let hash = hash(need);
        Some(Lead { shortcuts: self, hash, near: self.pool.near(hash)? })
    }

    /// Takes a reference to a slot that was seen to serve `need`, if it still does.
    #[inline(always)]
    fn claim(&self, slot: &Slot<R>, need: &Key) -> Option<Ref<R>> {
        let open = |state| state & (LISTED | HITS_FULL | REFS_FULL) == LISTED;
        let add = |state| open(state).then_some(state + HIT + 1);
        slot.state.fetch_update(Acquire, Relaxed, add).ok()?;
        let taken = Ref(slot.into());
        // The slot may have been recycled since it was seen. Now it cannot be.
        if !slot.serves(need) {
            self.false_hits.fetch_add(1, Release);
            return None;
        }
        self.stamp(slot);
        Some(taken)
    }

    /// The bucket and the tag for `hash`.
    #[inline(always)]
    fn bucket(&self, hash: u64) -> Option<(&Bucket<R>, usize)> {
        let order = self.order.load(Acquire);
        let table = self.tables.get(order as usize)?.get()?;
        Some((table.get(index(hash, order))?, (hash >> 24) as usize & TAG))
    }

    /// Not an atomic increment: threads that race lose ticks, which only blurs the eviction order.
    #[inline(always)]
    fn stamp(&self, slot: &Slot<R>) {
        let now = self.clock.0.load(Relaxed) + 1;
        self.clock.0.store(now, Relaxed);
        slot.used.store(now, Relaxed);
    }
}

/// Where the slots for one hash may be. They may hold anything by now, or nothing.
pub(crate) struct Lead<'a, R: Registrar> {
    shortcuts: &'a Shortcuts<R>,
    hash: u64,
    near: &'a [Slot<R>; NEAR],
}

impl<'a, R: Registrar> Lead<'a, R> {
    /// Starts to load what [`take`](Self::take) is likely to read, without waiting for it.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        self.near.iter().for_each(|slot| prefetch(slot));
    }

    #[inline(always)]
    pub(crate) fn take(self, need: &Key) -> Option<Ref<R>> {
        self.shortcuts.claim(self.follow(need)?, need)
    }

    #[inline(always)]
    fn follow(&self, need: &Key) -> Option<&'a Slot<R>> {
        for slot in self.near {
            if slot.offers(need) {
                return Some(slot);
            }
        }
        let (bucket, tag) = self.shortcuts.bucket(self.hash)?;
        let ways = bucket.iter().map(|way| way.load(Acquire));
        // SAFETY: `remember` stores only slots of the pool, which keeps them allocated.
        let slot = |way: *mut Slot<R>| unsafe { way.map_addr(|it| it & !TAG).as_ref() };
        ways.filter(|way| way.addr() & TAG == tag).filter_map(slot).find(|it| it.offers(need))
    }
}

#[inline(always)]
fn hash(key: &Key) -> u64 {
    /// Addresses this close are likely to be served by one registration.
    const NEAR_BITS: u32 = 12;
    /// 2^64 over the golden ratio. One round of it would cluster at some strides.
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    let rest = (key.id << 32) ^ (u64::from(key.access.bits()) << 52);
    let hash = ((key.span.start as u64 >> NEAR_BITS) ^ rest).wrapping_mul(MIXER);
    (hash ^ (hash >> 32)).wrapping_mul(MIXER)
}

/// Hints that the cache line at `address` will be wanted soon, where the processor takes hints.
#[inline(always)]
fn prefetch<T>(address: *const T) {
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
    use std::mem;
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
    fn churn_does_not_grow_the_pool_beyond_its_bound() {
        for (live, slots) in [(16, 16), (33, 16), (1024, 16), (4096, 8), (5000, 8)] {
            let (pool, mut random) = (Pool::<Null>::new(), fastrand::Rng::with_seed(1));
            let mut spots: Vec<_> = (0..live).map(|_| pool.take(random.u64(..)).1).collect();
            for _ in 0..20 * live {
                let fresh = pool.take(random.u64(..)).1;
                pool.give(mem::replace(&mut spots[random.usize(..live)], fresh));
            }
            assert!(pool.capacity() < slots * (live + 1), "{} for {live}", pool.capacity());
        }
    }

    #[test]
    fn a_slot_recycled_in_the_middle_of_a_hit_neither_serves_it_nor_counts_it() {
        let (shortcuts, ledger) = (Shortcuts::new(), Ledger::new(Null));
        let [old, new] = [1, 2].map(|at| Request::new(at, 1, Access::empty()).key().unwrap());
        let list =
            |key: &Key| shortcuts.list(key, ledger.register(key.span, key.access, &()).unwrap());
        let listing = list(&old);
        shortcuts.remember(&old, &listing);
        let found = shortcuts.lead(&old).unwrap().follow(&old).unwrap();

        drop(listing);
        let listing = list(&new);
        assert_eq!(listing.0.0, found.into());
        let used = listing.used();
        assert!(shortcuts.claim(found, &old).is_none());
        assert_eq!(listing.collect_hits(), shortcuts.false_hits());
        assert_eq!((listing.others(), listing.used()), (0, used));
    }
}
