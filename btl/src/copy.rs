//! Copying a message, where `memcpy` is not the quickest way.

/// As `to.copy_from_slice(from)`, but with no call for up to 64 bytes, and without the string
/// instruction on processors where that is slow.
///
/// # Panics
///
/// If the lengths differ.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    match from.len() {
        8..=16 => both_ends::<8>(to, from),
        65.. => long(to, from),
        33.. => both_ends::<32>(to, from),
        17.. => both_ends::<16>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        1 => to[0] = from[0],
        0 => {}
    }
}

/// Covers `N` to `2 * N` bytes with two moves that may overlap.
#[inline(always)]
fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let tail = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[tail..][..N].copy_from_slice(&from[tail..][..N]);
}

#[inline(never)]
fn long(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if zen::STRING_COPIES.contains(&from.len())
        && crate::Processor::current() == crate::Processor::Zen3Or4
        && is_x86_feature_detected!("avx")
    {
        // SAFETY: the processor has AVX.
        return unsafe { zen::copy(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
mod zen {
    use std::arch::x86_64::__m256i;
    use std::mem::MaybeUninit;
    use std::ops::RangeInclusive;

    /// For these lengths glibc 2.36 uses `rep movsb`. That takes a tenth longer than a loop, and
    /// ten times as long if the two sides lie a few bytes apart in their pages.
    pub(super) const STRING_COPIES: RangeInclusive<usize> = 2113..=512 << 10;

    /// Copies 128 bytes or more.
    #[target_feature(enable = "avx")]
    pub(super) fn copy(to: &mut [u8], from: &[u8]) {
        // The bytes may be uninitialised, since a caller in C may send a struct's padding.
        type Block = [MaybeUninit<__m256i>; 4];
        const BLOCK: usize = size_of::<Block>();
        let block = |to: &mut [u8], from: &[u8]| {
            let (to, from) = (&mut to[..BLOCK], &from[..BLOCK]);
            // SAFETY: both are a block long. The empty `asm!` does nothing, but keeps the compiler
            // from turning the loop back into `memcpy`.
            unsafe {
                let block = from.as_ptr().cast::<Block>().read_unaligned();
                to.as_mut_ptr().cast::<Block>().write_unaligned(block);
                std::arch::asm!("", options(nomem, nostack, preserves_flags));
            }
        };
        let (aligned, last) = (BLOCK - to.as_ptr().addr() % 64, from.len() - BLOCK);
        block(to, from);
        let blocks = to[aligned..].chunks_exact_mut(BLOCK).zip(from[aligned..].chunks_exact(BLOCK));
        for (to, from) in blocks {
            block(to, from);
        }
        block(&mut to[last..], &from[last..]);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_length_is_copied_whole() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..=from.len() {
            let mut to = vec![0; len];
            super::copy(&mut to, &from[..len]);
            assert_eq!(to, from[..len]);
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_loop_copies_any_length_to_any_alignment_and_nothing_more() {
        // Without AVX there is nothing to test, since the loop is never chosen.
        if !is_x86_feature_detected!("avx") {
            return;
        }
        let from: Vec<u8> = (0..512).map(|at| (at % 255 + 1) as u8).collect();
        for (start, len) in (0..64).flat_map(|start| (128..400).map(move |len| (start, len))) {
            let (mut to, mut wanted) = ([0; 512], [0; 512]);
            wanted[start..][..len].copy_from_slice(&from[..len]);
            // SAFETY: AVX was detected.
            unsafe { super::zen::copy(&mut to[start..][..len], &from[..len]) };
            assert_eq!(to, wanted, "{len} bytes to offset {start}");
        }
    }
}
