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
    pool: Arc<Pool<R>>,
}

impl<R: Registrar> Shortcuts<R> {
    pub(crate) fn new() -> Self {
        Self {
            tables: array::from_fn(|_| OnceLock::new()),
            order: AtomicU32::new(0),
            clock: Clock(AtomicU64::new(0)),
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
        // Pairs with the update in `take`.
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
            // Pairs with the load in `follow`.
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

    /// Takes a reference to a listed entry that serves `need`, if a shortcut leads to one.
    #[inline]
    pub(crate) fn take(&self, need: &Key) -> Option<Ref<R>> {
        let (pointer, slot) = self.follow(need)?;
        let open = |state| state & (LISTED | HITS_FULL | REFS_FULL) == LISTED;
        let add = |state| open(state).then_some(state + HIT + 1);
        slot.state.fetch_update(Acquire, Relaxed, add).ok()?;
        let taken = Ref(pointer);
        self.stamp(slot);
        // The slot may have been recycled since `follow` read it. Now it cannot be.
        slot.serves(need).then_some(taken)
    }

    #[inline]
    fn follow(&self, need: &Key) -> Option<(NonNull<Slot<R>>, &Slot<R>)> {
        let (bucket, tag) = self.bucket(need)?;
        let ways = bucket.iter().rev().map(|way| way.load(Acquire));
        let tagged = ways.fold(ptr::null_mut(), |other, way| {
            select_unpredictable(way.addr() & TAG == tag, way, other)
        });
        let pointer = NonNull::new(tagged.map_addr(|address| address & !TAG))?;
        // SAFETY: `remember` stores only slots of our pool, which keeps them allocated.
        let slot = unsafe { pointer.as_ref() };
        slot.serves(need).then_some((pointer, slot))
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
