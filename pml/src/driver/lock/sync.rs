//! What the lock needs of the machine. The model tests replace this module.

use std::sync::atomic::compiler_fence;
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

// Unlike the standard one, it lets no waiter starve while two others take turns.
pub(super) use parking_lot::Mutex;

/// The cheap side of an asymmetric fence. It costs nothing, and orders only against
/// [`heavy_fence`](super::policy::Policy::heavy_fence).
#[inline(always)]
pub(super) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Tells this thread from all others that are alive. A thread that gets the number of one that has
/// ended also gets its memory, and so sees all that it did.
#[inline(always)]
pub(super) fn thread_id() -> usize {
    // In a shared library, the address of a thread-local variable takes a call.
    #[cfg(target_arch = "x86_64")]
    {
        let id;
        // SAFETY: the ABI puts the thread pointer at this address.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) id, options(nostack, pure, nomem, preserves_flags))
        };
        id
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        thread_local!(static MARK: u8 = const { 0 });
        MARK.with(|mark| std::ptr::from_ref(mark).addr())
    }
}
