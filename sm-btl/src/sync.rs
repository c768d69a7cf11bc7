//! Everything that orders memory between processes. The model tests replace this module.

use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// Half of a fence: free, but it only orders against [`heavy_fence`], and only in a process that
/// has [`register_membarrier`]led.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Fences here and in every enrolled thread that is running now, unless the kernel refuses.
pub(crate) fn heavy_fence() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Makes this process subject to others' heavy fences, unless the kernel refuses.
pub(crate) fn register_membarrier() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}
