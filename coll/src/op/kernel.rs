//! The loop of every reduction.
//!
//! It reads a chunk of both operands before it writes any result. So the compiler can vectorise it
//! without knowing whether the result replaces an operand.

use bytemuck::Pod;

/// The elements in a chunk.
pub(super) const LANES: usize = 16;

/// Longer elements gain nothing from chunks, which would only take up stack.
const LONGEST_IN_CHUNKS: usize = 16;

/// Applies `one` to each pair of elements.
///
/// # Safety
///
/// As for [`Operator::combine`](super::Operator::combine).
#[inline(always)]
pub(super) unsafe fn elementwise<T: Pod>(
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    len: usize,
    one: impl Fn(T, T) -> T,
) {
    // SAFETY: as the caller promises.
    unsafe {
        if size_of::<T>() > LONGEST_IN_CHUNKS {
            return each(left, right, out, 0..len, one);
        }
        chunked(
            left,
            right,
            out,
            len,
            &one,
            #[inline(always)]
            |mut left: [T; LANES], right| {
                for lane in 0..LANES {
                    left[lane] = one(left[lane], right[lane]);
                }
                left
            },
        );
    }
}

/// Applies `many` to whole chunks and `one` to the rest, with the widest vectors that there are.
///
/// # Safety
///
/// As for [`elementwise`].
#[inline(always)]
pub(super) unsafe fn chunked<T: Pod>(
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    len: usize,
    one: impl Fn(T, T) -> T,
    many: impl Fn([T; LANES], [T; LANES]) -> [T; LANES],
) {
    let chunks = len - len.checked_rem(size_of::<[T; LANES]>()).unwrap_or(len);
    // SAFETY: as the caller promises, and AVX2 is used only where the processor has it.
    unsafe {
        match chunks {
            0 => {}
            #[cfg(target_arch = "x86_64")]
            _ if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") => {
                each_with_avx2(left, right, out, chunks, many);
            }
            _ => each(left, right, out, 0..chunks, many),
        }
        each(left, right, out, chunks..len, one);
    }
}

/// # Safety
///
/// As for [`each`], and the processor has the features.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn each_with_avx2<V: Copy>(
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    len: usize,
    apply: impl Fn(V, V) -> V,
) {
    // SAFETY: as the caller promises.
    unsafe { each(left, right, out, 0..len, apply) }
}

/// # Safety
///
/// As for [`elementwise`], for the `bytes`, which are a whole number of values of plain data.
#[inline(always)]
unsafe fn each<V: Copy>(
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    bytes: std::ops::Range<usize>,
    apply: impl Fn(V, V) -> V,
) {
    let mut at = bytes.start;
    while at < bytes.end && size_of::<V>() > 0 {
        // SAFETY: as the caller promises.
        unsafe {
            let read = |operand: *const u8| operand.add(at).cast::<V>().read_unaligned();
            out.add(at).cast::<V>().write_unaligned(apply(read(left), read(right)));
        }
        at += size_of::<V>();
    }
}
