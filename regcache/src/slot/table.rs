//! The lock-free look-up table. A look-up tries the slots that its hash points to, and then a
//! bucket of pointers to slots that served similar addresses. If neither has the entry, the caller
//! searches the index under the lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::pool::{NEAR, ORDERS, Pool, SlotId, index};
use super::reference::{CACHED, CacheRef, HIT, HITS_FULL, Origin, REFS_FULL, Ref, Slot};
use crate::Registrar;
use crate::entry::Entry;
use crate::key::CacheKey;
use crate::sync::{AtomicPtr, AtomicU32, AtomicU64};

/// The slots that last served addresses with one hash, newest first. There is at least one bucket
/// for each cached entry. A fifth slot pushes the oldest out.
type Bucket<R> = [AtomicPtr<Slot<R>>; 4];

/// The bits of a pointer that a slot's alignment leaves free. They hold more of the hash.
const TAG: usize = 63;

/// Orders uses for eviction. Every hit writes it, so it has cache lines of its own.
#[repr(align(128))]
struct Clock(AtomicU64);

/// Finds the cached entries in one pool without a lock.
pub(crate) struct LookupTable<R: Registrar> {
    /// Table `n` has `2^n` buckets. An outgrown table stays, since a hit may still be reading it.
    buckets_by_order: [OnceLock<Box<[Bucket<R>]>>; ORDERS],
    order: AtomicU32,
    clock: Clock,
    /// Hits that a slot counted although it had been recycled, and served nobody.
    false_hits: AtomicU64,
    pool: Arc<Pool<R>>,
}

impl<R: Registrar> LookupTable<R> {
    pub(crate) fn new() -> Self {
        Self {
            buckets_by_order: [const { OnceLock::new() }; ORDERS],
            order: AtomicU32::new(0),
            clock: Clock(AtomicU64::new(0)),
            false_hits: AtomicU64::new(0),
            pool: Arc::new(Pool::new()),
        }
    }

    /// Puts `entry` in a slot.
    pub(crate) fn insert(&self, key: &CacheKey, entry: Entry<R>) -> CacheRef<R> {
        let (slot, slot_id) = self.take_slot(key);
        let origin = Origin { pool: Arc::clone(&self.pool), slot_id };
        // SAFETY: The slot was just taken from the pool.
        let cached = CacheRef(unsafe { Ref::fill(slot.into(), entry, Some(origin)) });
        self.publish(slot, key);
        cached
    }

    /// Moves an idle entry out of a chunk that the pool has outgrown, since hashes point only into
    /// the newest chunk.
    pub(crate) fn relocate(&self, key: &CacheKey, cached: &mut CacheRef<R>) {
        if self.pool.is_outgrown(self.origin_of(cached).slot_id) && cached.close_if_idle() {
            let (slot, slot_id) = self.take_slot(key);
            // SAFETY: It was closed with no other reference, and the slot was just taken.
            unsafe { cached.0.relocate(slot, slot_id) };
            self.publish(slot, key);
        }
    }

    /// When the pool grows the buckets start empty, so that every entry is searched for under the
    /// lock once more, which relocates it.
    fn take_slot(&self, key: &CacheKey) -> (&Slot<R>, SlotId) {
        const { assert!(TAG < align_of::<Slot<R>>()) };
        let (slot, slot_id) = self.pool.take(hash(key));
        let order = slot_id.order() - 1;
        let (table, mut buckets) = (&self.buckets_by_order[order as usize], Vec::new());
        // Without memory the old table goes on serving, and more look-ups search.
        if table.get().is_some() || buckets.try_reserve_exact(1 << order).is_ok() {
            table.get_or_init(|| {
                buckets.resize_with(1 << order, Bucket::default);
                buckets.into_boxed_slice()
            });
            self.order.fetch_max(order, Release);
        }
        (slot, slot_id)
    }

    fn origin_of<'a>(&self, cached: &'a CacheRef<R>) -> &'a Origin<R> {
        let origin = cached.0.details.origin.as_ref();
        origin.filter(|origin| Arc::ptr_eq(&origin.pool, &self.pool)).expect("it was inserted here")
    }

    fn publish(&self, slot: &Slot<R>, key: &CacheKey) {
        slot.span.store(key.span);
        slot.class.store(key.class(), Relaxed);
        slot.id.store(key.id, Relaxed);
        self.stamp(slot);
        // Pairs with the update in `acquire`.
        slot.state.fetch_or(CACHED, Release);
    }

    /// Makes look-ups like `need` find `cached`, which must come from [`insert`](Self::insert).
    pub(crate) fn remember(&self, need: &CacheKey, cached: &CacheRef<R>) {
        self.origin_of(cached);
        let Some((bucket, tag)) = self.bucket(hash(need)) else { return };
        let newest = cached.0.0.as_ptr().map_addr(|address| address | tag);
        let mut newer = newest;
        for way in bucket {
            let older = way.load(Acquire);
            // Pairs with the loads of a `Probe`.
            way.store(newer, Release);
            if older == newest {
                break;
            }
            newer = older;
        }
    }

    /// Marks `cached` as used now.
    pub(crate) fn touch(&self, cached: &CacheRef<R>) {
        self.stamp(cached.0.slot());
    }

    /// Whether the table seems to have an entry that serves `need` at the moment.
    pub(crate) fn may_serve(&self, need: &CacheKey) -> bool {
        self.probe(need).is_some_and(|probe| probe.find(need).is_some())
    }

    /// How many of the hits that slots have counted so far served nobody.
    pub(crate) fn false_hits(&self) -> u64 {
        // Pairs with the addition in `acquire`, so that the slots' counts include these.
        self.false_hits.load(Acquire)
    }

    /// Takes a reference to a cached entry that serves `need`, if the table has one.
    #[inline(always)]
    pub(crate) fn take(&self, need: &CacheKey) -> Option<Ref<R>> {
        let probe = self.probe(need)?;
        probe.prefetch();
        probe.take(need)
    }

    /// The first half of [`take`](Self::take), which reads no slot and no bucket.
    #[inline(always)]
    pub(crate) fn probe(&self, need: &CacheKey) -> Option<Probe<'_, R>> {
        let hash = hash(need);
        Some(Probe { table: self, hash, near: self.pool.near(hash)? })
    }

    /// Takes a reference to a slot that was seen to serve `need`, if it still does.
    #[inline(always)]
    pub(super) fn acquire(&self, slot: &Slot<R>, need: &CacheKey) -> Option<Ref<R>> {
        let publish = |state| state & (CACHED | HITS_FULL | REFS_FULL) == CACHED;
        let add = |state| publish(state).then_some(state + HIT + 1);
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
        let table = self.buckets_by_order.get(order as usize)?.get()?;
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

/// A look-up that has hashed its key. The slots that it points to may hold anything, or nothing.
pub(crate) struct Probe<'a, R: Registrar> {
    table: &'a LookupTable<R>,
    hash: u64,
    near: &'a [Slot<R>; NEAR],
}

impl<'a, R: Registrar> Probe<'a, R> {
    /// Starts to load what [`take`](Self::take) is likely to read, without waiting for it.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        self.near.iter().for_each(|slot| prefetch(slot));
    }

    #[inline(always)]
    pub(crate) fn take(self, need: &CacheKey) -> Option<Ref<R>> {
        self.table.acquire(self.find(need)?, need)
    }

    #[inline(always)]
    pub(super) fn find(&self, need: &CacheKey) -> Option<&'a Slot<R>> {
        for slot in self.near {
            if slot.may_serve(need) {
                return Some(slot);
            }
        }
        let (bucket, tag) = self.table.bucket(self.hash)?;
        let ways = bucket.iter().map(|way| way.load(Acquire));
        // SAFETY: `remember` stores only slots of the pool, which keeps them allocated.
        let slot = |way: *mut Slot<R>| unsafe { way.map_addr(|it| it & !TAG).as_ref() };
        ways.filter(|way| way.addr() & TAG == tag).filter_map(slot).find(|it| it.may_serve(need))
    }
}

#[inline(always)]
fn hash(key: &CacheKey) -> u64 {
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
