//! The system allocator, weighed, and made to fail on request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Smaller allocations never fail: as in any Rust program, a `Box` that cannot be had aborts.
const SMALL: usize = 1024;

static HELD: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// While allocations fail: the state of the dice, and one in how many does.
    static FAMINE: Cell<Option<(u64, u32)>> = const { Cell::new(None) };
    static FAILED: Cell<u64> = const { Cell::new(0) };
}

pub(crate) struct Allocator;

/// The bytes that the process has allocated and not freed.
pub(crate) fn held() -> usize {
    HELD.load(Relaxed)
}

/// Runs `work` while one in `odds` of this thread's allocations fails, and says how many did.
pub(crate) fn starve(seed: u64, odds: u32, work: impl FnOnce()) -> u64 {
    FAMINE.set(Some((seed, odds)));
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

fn fails(size: usize) -> bool {
    let Some((seed, odds)) = FAMINE.get().filter(|_| size >= SMALL) else { return false };
    let mut dice = fastrand::Rng::with_seed(seed);
    let fails = dice.u32(..odds) == 0;
    FAMINE.set(Some((dice.get_seed(), odds)));
    FAILED.set(FAILED.get() + u64::from(fails));
    fails
}

/// Replaces a block of `old` bytes by one of `new`, unless that is to fail.
fn weigh(old: usize, new: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let block = if new > old && fails(new) { ptr::null_mut() } else { allocate() };
    if !block.is_null() {
        HELD.fetch_add(new.wrapping_sub(old), Relaxed);
    }
    block
}

// SAFETY: every call goes to the system allocator unchanged or fails, and nothing here allocates.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller's promises are the ones required.
        weigh(0, layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        weigh(0, layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        weigh(layout.size(), size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
