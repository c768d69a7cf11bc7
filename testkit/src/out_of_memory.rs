//! Making a thread's allocations fail. It takes a [`CountingAllocator`](crate::CountingAllocator).

use std::cell::Cell;

/// Which allocations fail. As in any Rust program, a `Box` that cannot be had aborts.
#[derive(Debug, Clone, Copy)]
pub struct OutOfMemory {
    /// Seeds the choice of allocations that fail.
    pub seed: u64,
    /// One in this many fails.
    pub odds: u32,
    /// A shorter allocation than this never fails, unless it is a pool's slab.
    pub smallest: usize,
}

thread_local! {
    static IN_FORCE: Cell<Option<OutOfMemory>> = const { Cell::new(None) };
    static FAILED: Cell<u64> = const { Cell::new(0) };
}

impl OutOfMemory {
    /// Every allocation fails.
    pub const TOTAL: Self = Self::of_at_least(0);

    /// Every slab fails, and every allocation of at least `smallest` bytes.
    pub const fn of_at_least(smallest: usize) -> Self {
        Self { seed: 0, odds: 1, smallest }
    }

    /// Runs `work` with these failures on this thread, and returns its result with the number of
    /// failures.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> (T, u64) {
        (with(Some(self), work), FAILED.take())
    }
}

/// Runs `work` with no failures, for a test's own needs.
pub fn without_failures<T>(work: impl FnOnce() -> T) -> T {
    with(None, work)
}

fn with<T>(failures: Option<OutOfMemory>, work: impl FnOnce() -> T) -> T {
    let outer = IN_FORCE.replace(failures);
    let result = work();
    IN_FORCE.set(outer);
    result
}

pub(crate) fn fails(size: usize, is_slab: bool) -> bool {
    // A failed assertion has to be able to say so.
    let applies = |it: &OutOfMemory| (is_slab || size >= it.smallest) && !std::thread::panicking();
    let Some(failures) = IN_FORCE.get().filter(applies) else { return false };
    let mut random = fastrand::Rng::with_seed(failures.seed);
    let fails = random.u32(..failures.odds) == 0;
    IN_FORCE.set(Some(OutOfMemory { seed: random.get_seed(), ..failures }));
    FAILED.set(FAILED.get() + u64::from(fails));
    fails
}
