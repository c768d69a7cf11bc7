//! Making a thread's allocations fail. It takes a [`CountingAllocator`](crate::CountingAllocator).

use std::cell::Cell;

/// Which allocations fail. As in any Rust program, a `Box` that cannot be had aborts.
#[derive(Debug, Clone, Copy)]
pub struct Famine {
    /// Chooses among them.
    pub seed: u64,
    /// One in this many fails.
    pub odds: u32,
    /// Apart from pools' slabs, only those of at least this many bytes do.
    pub smallest: usize,
}

thread_local! {
    static FAMINE: Cell<Option<Famine>> = const { Cell::new(None) };
    static FAILED: Cell<u64> = const { Cell::new(0) };
}

impl Famine {
    /// Every allocation fails.
    pub const TOTAL: Self = Self::of_at_least(0);

    /// Every slab fails, and every allocation of at least `smallest` bytes.
    pub const fn of_at_least(smallest: usize) -> Self {
        Self { seed: 0, odds: 1, smallest }
    }

    /// Runs `work` while this thread suffers, and returns its result with the number of failures.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> (T, u64) {
        (with(Some(self), work), FAILED.take())
    }
}

/// Runs `work` with no failures, for a test's own needs.
pub fn spare<T>(work: impl FnOnce() -> T) -> T {
    with(None, work)
}

fn with<T>(famine: Option<Famine>, work: impl FnOnce() -> T) -> T {
    let outer = FAMINE.replace(famine);
    let result = work();
    FAMINE.set(outer);
    result
}

pub(crate) fn fails(size: usize, is_slab: bool) -> bool {
    // A failed assertion has to be able to say so.
    let applies = |it: &Famine| (is_slab || size >= it.smallest) && !std::thread::panicking();
    let Some(famine) = FAMINE.get().filter(applies) else { return false };
    let mut dice = fastrand::Rng::with_seed(famine.seed);
    let fails = dice.u32(..famine.odds) == 0;
    FAMINE.set(Some(Famine { seed: dice.get_seed(), ..famine }));
    FAILED.set(FAILED.get() + u64::from(fails));
    fails
}
