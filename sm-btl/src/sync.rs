//! Everything that orders memory between processes. The model tests replace this module.

use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// Half of a fence: free, but it only orders against [`heavy_fence`], and only in a process that
/// has [`enrol`]led.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Fences here and in every enrolled thread that is running now, unless the kernel refuses.
pub(crate) fn heavy_fence() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Makes this process subject to others' heavy fences, unless the kernel refuses.
pub(crate) fn enrol() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Starts taking the cache line of `word` from other cores. This is only a hint.
#[inline(always)]
pub(crate) fn prefetch_for_write(word: &AtomicU64) {
    // SAFETY: a prefetch has no effect that a program can see, even on a processor that lacks it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    let _ = word;
}

/// Starts moving the cache line of `word` to the cache that cores share. This is only a hint.
#[inline(always)]
pub(crate) fn demote(word: &AtomicU64) {
    // SAFETY: this has no effect that a program can see, and is a no-op on processors that lack it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("cldemote [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    let _ = word;
}
