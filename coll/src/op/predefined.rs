//! The usual operators, on the primitive numbers.

use super::{Operator, kernel};

/// Addition. Integers wrap.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sum;

/// Multiplication. Integers wrap.
#[derive(Debug, Clone, Copy, Default)]
pub struct Product;

/// The least value, or a NaN if there is one.
#[derive(Debug, Clone, Copy, Default)]
pub struct Min;

/// The greatest value, or a NaN if there is one.
#[derive(Debug, Clone, Copy, Default)]
pub struct Max;

/// The bitwise and of integers.
#[derive(Debug, Clone, Copy, Default)]
pub struct BitAnd;

/// The bitwise or of integers.
#[derive(Debug, Clone, Copy, Default)]
pub struct BitOr;

/// The bitwise exclusive or of integers.
#[derive(Debug, Clone, Copy, Default)]
pub struct BitXor;

/// What an operator does to one pair of a primitive type.
trait Apply<T> {
    fn apply(left: T, right: T) -> T;
}

macro_rules! operators {
    ([$($type:ty),+] $operators:tt) => {
        $(operators!($type, $operators);)+
    };
    ($type:ty, { $($operator:ident: |$left:ident, $right:ident| $result:expr,)+ }) => {$(
        impl Apply<$type> for $operator {
            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $result
            }
        }

        // SAFETY: the kernel writes whole values of plain data at `out`.
        unsafe impl Operator<$type> for $operator {
            #[inline]
            unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize) {
                // SAFETY: as the caller promises.
                unsafe { kernel::elementwise::<$type>(left, right, out, len, Self::apply) }
            }
        }
    )+};
}

operators!([i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize] {
    Sum: |a, b| a.wrapping_add(b),
    Product: |a, b| a.wrapping_mul(b),
    Min: |a, b| a.min(b),
    Max: |a, b| a.max(b),
    BitAnd: |a, b| a & b,
    BitOr: |a, b| a | b,
    BitXor: |a, b| a ^ b,
});

// Which of two NaNs an instruction passes on is up to the compiler, and may differ between a vector
// loop and its tail. Naming the left one gives all ranks the same bits.
operators!([f32, f64] {
    Sum: |a, b| if a.is_nan() { a } else { a + b },
    Product: |a, b| if a.is_nan() { a } else { a * b },
    Min: |a, b| if a.is_nan() | (a < b) { a } else { b },
    Max: |a, b| if a.is_nan() | (a > b) { a } else { b },
});

/// Half-precision values are combined as `f32`, and each result is rounded.
#[cfg(feature = "half")]
mod half_precision {
    use half::slice::HalfFloatSliceExt;
    use half::{bf16, f16};

    use super::kernel::{self, LANES};
    use super::{Apply, Max, Min, Operator, Product, Sum};

    #[inline(always)]
    fn of_f16<R: Apply<f32>>(mut left: [f16; LANES], right: [f16; LANES]) -> [f16; LANES] {
        let (mut wide_left, mut wide_right) = ([0.0; LANES], [0.0; LANES]);
        left.convert_to_f32_slice(&mut wide_left);
        right.convert_to_f32_slice(&mut wide_right);
        for (left, right) in wide_left.iter_mut().zip(wide_right) {
            *left = R::apply(*left, right);
        }
        left.convert_from_f32_slice(&wide_left);
        left
    }

    macro_rules! operators {
        ($($operator:ident),+) => {$(
            // SAFETY: the kernel writes whole values of plain data at `out`.
            unsafe impl Operator<f16> for $operator {
                #[inline]
                unsafe fn combine(&self, a: *const u8, b: *const u8, out: *mut u8, len: usize) {
                    let one = |a: f16, b: f16| f16::from_f32(Self::apply(a.to_f32(), b.to_f32()));
                    // SAFETY: as the caller promises.
                    unsafe { kernel::chunked(a, b, out, len, one, of_f16::<Self>) }
                }
            }

            // SAFETY: as above.
            unsafe impl Operator<bf16> for $operator {
                #[inline]
                unsafe fn combine(&self, a: *const u8, b: *const u8, out: *mut u8, len: usize) {
                    let one = |a: bf16, b: bf16| bf16::from_f32(Self::apply(a.into(), b.into()));
                    // SAFETY: as the caller promises.
                    unsafe { kernel::elementwise(a, b, out, len, one) }
                }
            }
        )+};
    }

    operators!(Sum, Product, Min, Max);
}
