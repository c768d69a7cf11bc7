//! Stands in for the crate's `sync` module.

pub(crate) use loom::sync::atomic::{AtomicU64, fence};

#[allow(non_snake_case)]
pub(crate) mod Ordering {
    pub(crate) use loom::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

    pub(crate) use super::super::{FENCE as SeqCst, PUBLISH as Release};
}

/// With a heavy fence on the other side, this is what the kernel promises.
pub(crate) fn light_fence() {
    fence(Ordering::SeqCst);
}
