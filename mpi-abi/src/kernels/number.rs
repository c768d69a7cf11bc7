//! Arithmetic on C's and Fortran's floating-point types.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use half::f16;
use rustc_apfloat::{Float, FloatConvert, ieee};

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

reals!(f16, f32, f64);

/// A type of 16 bytes that Rust lacks, computed in software.
macro_rules! software_real {
    ($(#[$doc:meta])+ $name:ident($format:ty), is_known: $is_known:expr) => {
        $(#[$doc])+
        #[derive(Debug, Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(crate) u128);

        impl $name {
            fn value(self) -> $format {
                // What lies above the format's bits is padding.
                <$format>::from_bits(self.0 & (u128::MAX >> (128 - <$format>::BITS)))
            }
        }

        impl Real for $name {
            const IS_KNOWN: bool = $is_known;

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

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.value() == other.value()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.value().partial_cmp(&other.value())
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
type LongDoubleFormat = ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
type LongDoubleFormat = ieee::Quad;

software_real! {
    /// C's `long double`. On POWER its format is a compiler option.
    LongDouble(LongDoubleFormat), is_known: !cfg!(target_arch = "powerpc64")
}

software_real! {
    /// IEEE 754's quadruple precision, which is Fortran's `REAL*16`.
    Quad(ieee::Quad), is_known: true
}

impl LongDouble {
    /// The same number, unless the format is not known.
    pub(crate) fn to_quad(self) -> Option<Quad> {
        let quad: ieee::Quad = self.value().convert(&mut false).value;
        Self::IS_KNOWN.then(|| Quad(quad.to_bits()))
    }

    /// The nearest number, unless the format is not known.
    pub(crate) fn from_quad(quad: Quad) -> Option<Self> {
        let nearest: LongDoubleFormat = quad.value().convert(&mut false).value;
        Self::IS_KNOWN.then(|| Self(nearest.to_bits()))
    }
}
