//! Arithmetic on C's numeric types.

use std::cmp::Ordering;

use rustc_apfloat::Float;

pub(crate) trait Number: Copy + PartialOrd {
    /// False for a type that can be moved but not computed with.
    const IS_KNOWN: bool = true;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($type:ty)+: $plus:path, $minus:path, $times:path) => {$(
        impl Number for $type {
            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline]
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )+};
}

numbers!(i8 i16 i32 i64 u8 u16 u32 u64: Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
numbers!(f32 f64: std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

/// C's `long double`, which Rust lacks, in software.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub(crate) struct LongDouble(u128);

#[cfg(target_arch = "x86_64")]
type Format = rustc_apfloat::ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
type Format = rustc_apfloat::ieee::Quad;

impl LongDouble {
    fn value(self) -> Format {
        // What lies above the format's bits is padding.
        Format::from_bits(self.0 & (u128::MAX >> (128 - Format::BITS)))
    }
}

impl Number for LongDouble {
    // There, the format is a compiler option.
    const IS_KNOWN: bool = !cfg!(target_arch = "powerpc64");

    fn plus(self, other: Self) -> Self {
        Self((self.value() + other.value()).value.to_bits())
    }

    fn minus(self, other: Self) -> Self {
        Self((self.value() - other.value()).value.to_bits())
    }

    fn times(self, other: Self) -> Self {
        Self((self.value() * other.value()).value.to_bits())
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.value() == other.value()
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.value().partial_cmp(&other.value())
    }
}
