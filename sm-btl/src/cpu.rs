//! The crate's inline assembly: cache hints, stores that bypass the cache, and a request to valgrind.

use crate::sync::AtomicU64;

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

/// As `to.copy_from_slice(from)`, but with non-temporal stores: the whole cache lines of `to` go
/// straight to memory.
#[cfg(target_arch = "x86_64")]
pub(crate) fn stream(to: &mut [u8], from: &[u8]) {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _mm_sfence};

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes make a `Line`, and it has no padding.
    let (front, lines, back) = unsafe { to.align_to_mut::<Line>() };
    let (from_front, rest) = from.split_at(front.len());
    let (from_lines, from_back) = rest.split_at(size_of_val(lines));
    back.copy_from_slice(from_back);
    for (line, bytes) in lines.iter_mut().zip(from_lines.chunks_exact(size_of::<Line>())) {
        for (word, bytes) in line.0.iter_mut().zip(bytes.chunks_exact(size_of::<__m128i>())) {
            // SAFETY: `bytes` is a word long, and nothing touches `word` before the fence. Unlike
            // the intrinsics, this never makes a value of the padding that a caller in C may send.
            unsafe {
                asm!(
                    "movups {word}, [{from}]",
                    "movntps [{to}], {word}",
                    word = out(xmm_reg) _,
                    from = in(reg) bytes.as_ptr(),
                    to = in(reg) word,
                    options(nostack, preserves_flags),
                );
            }
        }
    }
    front.copy_from_slice(from_front);
    // SAFETY: every x86-64 has SSE. A release store alone would not order the stores above.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use btl::copy as stream;

/// Marks `len` bytes at `address` as initialised. Outside valgrind this does nothing.
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub(crate) fn mark_defined(address: u64, len: u64) {
    /// Memcheck's `MAKE_MEM_DEFINED_IF_ADDRESSABLE`. Unlike `MAKE_MEM_DEFINED`, it still lets the
    /// use of a freed buffer be reported.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_copies_any_length_to_any_alignment_and_nothing_more() {
        let from: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..64).flat_map(|start| (0..255).map(move |len| (start, len))) {
            let (mut to, mut wanted) = ([0; 384], [0; 384]);
            wanted[start..][..len].copy_from_slice(&from[..len]);
            stream(&mut to[start..][..len], &from[..len]);
            assert_eq!(to, wanted, "{len} bytes to offset {start}");
        }
    }
}
