//! Where listed slots live: packed together, and allocated for as long as any may be reached.

use std::iter;
use std::ptr::NonNull;
use std::sync::Mutex;

use super::Slot;
use crate::Registrar;
use crate::lock::lock;

/// Chunks double in length up to this many times.
const DOUBLINGS: usize = 8;
const FIRST_CHUNK: usize = 16;

pub(crate) struct Pool<R: Registrar>(Mutex<Lists<R>>);

struct Lists<R: Registrar> {
    chunks: Vec<NonNull<[Slot<R>]>>,
    vacant: Vec<NonNull<Slot<R>>>,
}

// SAFETY: The lists are locked, and the pool touches no slot's entry.
unsafe impl<R: Registrar> Send for Pool<R> {}
// SAFETY: As above.
unsafe impl<R: Registrar> Sync for Pool<R> {}

impl<R: Registrar> Pool<R> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Lists { chunks: Vec::new(), vacant: Vec::new() }))
    }

    /// A vacant slot, valid until the pool is dropped.
    pub(super) fn take(&self) -> NonNull<Slot<R>> {
        let Lists { chunks, vacant } = &mut *lock(&self.0);
        loop {
            if let Some(slot) = vacant.pop() {
                return slot;
            }
            let len = FIRST_CHUNK << chunks.len().min(DOUBLINGS);
            let chunk =
                NonNull::from(Box::leak(iter::repeat_with(Slot::vacant).take(len).collect()));
            chunks.push(chunk);
            // SAFETY: The offsets are inside the chunk.
            vacant.extend((0..len).rev().map(|at| unsafe { chunk.cast::<Slot<R>>().add(at) }));
        }
    }

    /// Takes back a slot that came from [`take`](Self::take) and is vacant again.
    pub(super) fn give(&self, slot: NonNull<Slot<R>>) {
        lock(&self.0).vacant.push(slot);
    }
}

impl<R: Registrar> Drop for Pool<R> {
    fn drop(&mut self) {
        for chunk in lock(&self.0).chunks.drain(..) {
            // SAFETY: It came from a box. Filled slots and shortcuts would be keeping us alive.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
