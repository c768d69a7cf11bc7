//! Scratch memory, and the pool that groups share it through.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A collective keeps this much for the next, so that a short one takes no lock. More goes back to
/// the pool, or a program with many groups would hold it many times over.
const KEPT: usize = 4 << 10;

/// The most buffers that wait in the pool.
const POOLED: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Scratch(Vec<u128>);

#[derive(Debug, Default)]
pub(crate) struct Pool(Mutex<Vec<Scratch>>);

impl Pool {
    fn lock(&self) -> MutexGuard<'_, Vec<Scratch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn put(&self, scratch: Scratch) {
        let mut pool = self.lock();
        if pool.len() < POOLED {
            pool.push(scratch);
        }
    }
}

impl Scratch {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        size_of_val(self.0.as_slice())
    }

    /// Its address. The bytes are initialised.
    #[inline]
    pub(crate) fn address(&mut self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    /// Replaces it with at least `len` bytes, and says whether there was memory for that.
    pub(crate) fn grow(&mut self, len: usize, pool: &Pool) -> bool {
        *self = if len > KEPT { pool.lock().pop().unwrap_or_default() } else { Self::default() };
        if self.len() < len {
            self.0 = Vec::new();
            self.0 = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<u128>())).unwrap_or_default();
        }
        self.len() >= len
    }

    /// Gives it to the pool if it is long, and says whether it was.
    #[inline(always)]
    pub(crate) fn release(&mut self, pool: &Pool) -> bool {
        let is_long = self.len() > KEPT;
        if is_long {
            pool.put(mem::take(self));
        }
        is_long
    }
}
