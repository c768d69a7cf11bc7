//! The system allocator, weighed, and made to fail on request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// No other allocations than a pool's slabs are zeroed and aligned to this.
const SLAB_ALIGN: usize = 64;

/// Which allocations may fail. As in any Rust program, a `Box` that cannot be had aborts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Famine {
    pub(crate) seed: u64,
    /// One in this many fails.
    pub(crate) odds: u32,
    /// Apart from pools' slabs, only those of at least this many bytes do.
    pub(crate) smallest: usize,
}

static HELD: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static FAMINE: Cell<Option<Famine>> = const { Cell::new(None) };
    static FAILED: Cell<u64> = const { Cell::new(0) };
}

pub(crate) struct Allocator;

/// The bytes that the process has allocated and not freed.
pub(crate) fn held() -> usize {
    HELD.load(Relaxed)
}

/// Runs `work` while this thread suffers `famine`, and says how many allocations failed.
pub(crate) fn starve(famine: Famine, work: impl FnOnce()) -> u64 {
    FAMINE.set(Some(famine));
    work();
    FAMINE.set(None);
    FAILED.take()
}

/// Runs `work` with no failures, for the soak's own needs.
pub(crate) fn spare<T>(work: impl FnOnce() -> T) -> T {
    let famine = FAMINE.take();
    let result = work();
    FAMINE.set(famine);
    result
}

fn fails(size: usize, is_slab: bool) -> bool {
    let Some(famine) = FAMINE.get().filter(|it| is_slab || size >= it.smallest) else {
        return false;
    };
    let mut dice = fastrand::Rng::with_seed(famine.seed);
    let fails = dice.u32(..famine.odds) == 0;
    FAMINE.set(Some(Famine { seed: dice.get_seed(), ..famine }));
    FAILED.set(FAILED.get() + u64::from(fails));
    fails
}

/// Replaces a block of `old` bytes by one of `new`, unless that is to fail.
fn weigh(old: usize, new: usize, is_slab: bool, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let block = if new > old && fails(new, is_slab) { ptr::null_mut() } else { allocate() };
    if !block.is_null() {
        HELD.fetch_add(new.wrapping_sub(old), Relaxed);
    }
    block
}

// SAFETY: every call goes to the system allocator unchanged or fails, and nothing here allocates.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller's promises are the ones required.
        weigh(0, layout.size(), false, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let is_slab = layout.align() >= SLAB_ALIGN;
        // SAFETY: as in `alloc`.
        weigh(0, layout.size(), is_slab, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        weigh(layout.size(), size, false, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
