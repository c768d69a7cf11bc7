//! Everything that orders memory between processes. The model tests replace this module.

use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// The cheap side of an asymmetric fence. It costs nothing, but orders only against
/// [`heavy_fence`], and only in a process that has called [`register_membarrier`].
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// The costly side: fences this thread and every running thread of a registered process. Returns
/// false if the kernel refuses.
pub(crate) fn heavy_fence() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Makes other processes' heavy fences reach this one. Returns false if the kernel refuses.
pub(crate) fn register_membarrier() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}
