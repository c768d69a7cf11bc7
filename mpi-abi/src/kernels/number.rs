//! Arithmetic on C's floating-point types.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use rustc_apfloat::Float;

pub(crate) trait Real: Pod {
    /// False for a type that can be moved but not computed with.
    const IS_KNOWN: bool = true;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! reals {
    ($($type:ty),+) => {$(
        impl Real for $type {
            #[inline]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline]
            fn minus(self, other: Self) -> Self {
                self - other
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                self * other
            }
        }
    )+};
}

reals!(f32, f64);

/// C's `long double`, which Rust lacks, in software.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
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

impl Real for LongDouble {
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
