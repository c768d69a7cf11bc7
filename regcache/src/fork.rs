//! Telling a forked child from its parent, without a system call or an `atfork` handler.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// The process that made a value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Process {
    /// `mark` holds `generation`, on a page that the kernel zeroes in a child.
    Marked { mark: &'static AtomicU64, generation: u64 },
    /// For systems that refuse `MADV_WIPEONFORK`.
    Pid(u32),
}

impl Process {
    pub(crate) fn current() -> Self {
        /// A child inherits this, so it counts on from all its ancestors.
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);

        let Some(mark) = mark() else { return Self::Pid(std::process::id()) };
        if mark.load(Relaxed) == 0 {
            // If this loses to another thread, that thread's number serves as well.
            let _ = mark.compare_exchange(0, GENERATIONS.fetch_add(1, Relaxed), Relaxed, Relaxed);
        }
        Self::Marked { mark, generation: mark.load(Relaxed) }
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        match self {
            Self::Marked { mark, generation } => mark.load(Relaxed) == generation,
            Self::Pid(pid) => pid == std::process::id(),
        }
    }
}

/// A static that is initialised once in each process: a forked child does not see its parent's.
pub(crate) struct PerProcess<T> {
    cell: AtomicPtr<(Process, OnceLock<T>)>,
    /// Makes this `Sync` only if threads may share the value.
    value: PhantomData<OnceLock<T>>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { cell: AtomicPtr::new(ptr::null_mut()), value: PhantomData }
    }

    pub(crate) fn get_or_init(&'static self, init: impl FnOnce() -> T) -> &'static T {
        loop {
            let seen = self.cell.load(Acquire);
            // SAFETY: A published cell is never freed.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && process.is_current()
            {
                return value.get_or_init(init);
            }
            let fresh = Box::into_raw(Box::new((Process::current(), OnceLock::new())));
            if self.cell.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: It came from `into_raw` and was not published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// The process's one wiped word. No `OnceLock`: a fork could copy it half initialised.
fn mark() -> Option<&'static AtomicU64> {
    static MARK: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());

    if MARK.load(Acquire).is_null() {
        let len = rustix::param::page_size();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The mapping is new, and is unmapped only if it was never published.
        unsafe {
            let page = mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE).ok()?;
            if madvise(page, len, Advice::LinuxWipeOnFork).is_err()
                || MARK.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire).is_err()
            {
                let _ = munmap(page, len);
            }
        }
    }
    // SAFETY: A published page is aligned, initialised to zero and never unmapped.
    unsafe { MARK.load(Acquire).as_ref() }
}
