//! Which kind of processor this is, for code whose quickest method depends on that.

use std::sync::LazyLock;

/// The kinds of processor that [`copy`](crate::copy) and the transports tell apart. It is a hint for
/// speed only: a later version may give a kind of its own to a processor that is `Other` now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Processor {
    /// Any x86-64 processor of Intel's.
    Intel,
    /// AMD's family 19h. Its string-copy instruction is slow, and so is a write to a cache line that
    /// two cores share.
    Zen3Or4,
    /// Any other, on any architecture.
    Other,
}

impl Processor {
    /// The kind that this process runs on. Only the first call asks the processor.
    #[inline]
    pub fn current() -> Self {
        static CURRENT: LazyLock<Processor> = LazyLock::new(Processor::detect);
        *CURRENT
    }

    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "`__cpuid` is safe in later versions of Rust")]
    fn detect() -> Self {
        use std::arch::x86_64::__cpuid;

        // SAFETY: every x86-64 has the instruction, and these two leaves.
        let (vendor, signature) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        // The vendor's name starts "GenuineIntel" or "AuthenticAMD".
        match (&vendor.to_le_bytes(), family) {
            (b"Genu", _) => Self::Intel,
            (b"Auth", 0x19) => Self::Zen3Or4,
            _ => Self::Other,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn detect() -> Self {
        Self::Other
    }
}
