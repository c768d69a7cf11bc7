//! The slots of cached entries, which stay allocated for as long as a look-up may reach any.
//!
//! A slot is placed by the hash of its key, so that most look-ups find it without reading a bucket,
//! and know which cache line they need before they have read any.
//!
//! Slots of older chunks are not used again. Memory is bounded all the same: a chunk is added only
//! when half of the newest is in use at once, so there are fewer than eight slots for each one that
//! was in use at the peak, or sixteen while the pool is small.

use std::iter;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use super::reference::Slot;
use crate::Registrar;
use crate::sync::{AtomicU32, Mutex, lock};

const MIN_ORDER: u32 = 7;

/// How many sizes of chunk there are. The largest would take 128 GiB, and each further one adds to
/// the stack that making a cache needs.
pub(super) const ORDERS: usize = 32;

/// Shorter chunks than this cost little, and are kept emptier so that fewer keys collide.
const SMALL: usize = 1 << 13;

/// How many slots a look-up tries, from the one that its hash points to.
pub(super) const NEAR: usize = 2;

pub(super) struct Pool<R: Registrar> {
    /// Chunk `n` has `2^n` slots, and spares so that the last has neighbours. Only the newest is
    /// taken from, until it is half full at most.
    chunks: [OnceLock<Box<[Slot<R>]>>; ORDERS],
    newest: AtomicU32,
    usage: Mutex<Usage>,
}

/// Which slots of the newest chunk are taken, and how many.
#[derive(Default)]
struct Usage {
    taken: Vec<bool>,
    count: usize,
}

/// A slot's chunk, and its index there.
#[derive(Clone, Copy)]
pub(super) struct SlotId(u32, usize);

impl SlotId {
    pub(super) fn order(self) -> u32 {
        self.0
    }
}

// SAFETY: The pool touches no slot's entry, and the rest of a slot is atomic.
unsafe impl<R: Registrar> Send for Pool<R> {}
// SAFETY: As above.
unsafe impl<R: Registrar> Sync for Pool<R> {}

impl<R: Registrar> Pool<R> {
    pub(super) fn new() -> Self {
        let chunks = [const { OnceLock::new() }; ORDERS];
        Self { chunks, newest: AtomicU32::new(0), usage: Mutex::default() }
    }

    /// A vacant slot, as near as can be to where `hash` points.
    pub(super) fn take(&self, hash: u64) -> (&Slot<R>, SlotId) {
        let Usage { taken, count } = &mut *lock(&self.usage);
        if *count == taken.len() / if taken.len() < SMALL { 4 } else { 2 } {
            let order = MIN_ORDER.max(self.newest.load(Relaxed) + 1);
            (*taken, *count) = (vec![false; 1 << order], 0);
            self.newest.store(order, Relaxed);
        }
        let order = self.newest.load(Relaxed);
        let mut at = index(hash, order);
        while taken[at] {
            at = (at + 1) % taken.len();
        }
        (taken[at], *count) = (true, *count + 1);
        let make = || iter::repeat_with(Slot::vacant).take(taken.len() + NEAR - 1).collect();
        (&self.chunks[order as usize].get_or_init(make)[at], SlotId(order, at))
    }

    /// Takes back a slot that came from [`take`](Self::take) and is vacant again.
    pub(super) fn give_back(&self, SlotId(order, at): SlotId) {
        let Usage { taken, count } = &mut *lock(&self.usage);
        if order == self.newest.load(Relaxed) {
            (taken[at], *count) = (false, *count - 1);
        }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.chunks.iter().filter_map(OnceLock::get).map(|chunk| chunk.len()).sum()
    }

    pub(super) fn is_outgrown(&self, SlotId(order, _): SlotId) -> bool {
        order != self.newest.load(Relaxed)
    }

    /// The slots that were most likely taken with `hash`.
    #[inline(always)]
    pub(super) fn near(&self, hash: u64) -> Option<&[Slot<R>; NEAR]> {
        let order = self.newest.load(Relaxed);
        self.chunks.get(order as usize)?.get()?.get(index(hash, order)..)?.first_chunk()
    }
}

/// The index for `hash` among `2^order`.
#[inline(always)]
pub(super) fn index(hash: u64, order: u32) -> usize {
    (hash >> (u64::BITS - order)) as usize
}
