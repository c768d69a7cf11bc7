//! Telling memcheck about bytes that another process wrote.

/// Marks `len` bytes at `address` as initialised. Outside valgrind this does nothing.
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub(super) fn mark_defined(address: u64, len: u64) {
    /// `MAKE_MEM_DEFINED_IF_ADDRESSABLE`, which leaves a freed buffer to be reported.
    const REQUEST: u64 = (b'M' as u64) << 24 | (b'C' as u64) << 16 | 11;
    let request = [REQUEST, address, len, 0, 0, 0];

    // SAFETY: the rotations add up to whole turns and the last instruction changes nothing.
    // Valgrind knows the sequence, reads `request` and answers in the output register.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") 0_u64 => _, options(nostack),
        );
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") &request, inout("x3") 0_u64 => _, options(nostack),
        );
    }
}
