//! The predefined operations. Each function here is one of the standard's families of datatypes,
//! and gives the code for the operations that apply to it.

mod number;

use std::ops::{BitAnd, BitOr, BitXor};

pub(crate) use self::number::LongDouble;
use self::number::Number;
use crate::abi::*;

/// `right[i] = left[i] op right[i]` for `count` elements, at any alignment.
pub(crate) type Kernel = unsafe fn(left: *const u8, right: *mut u8, count: usize);

macro_rules! kernel {
    ($type:ty, |$left:pat_param, $right:pat_param| $result:expr) => {
        Some(|left: *const u8, right: *mut u8, count: usize| {
            let (left, right) = (left.cast::<$type>(), right.cast::<$type>());
            for at in 0..count {
                // SAFETY: whoever calls a kernel promises `count` elements on each side.
                unsafe {
                    let ($left, $right) =
                        (left.add(at).read_unaligned(), right.add(at).read_unaligned());
                    right.add(at).write_unaligned($result);
                }
            }
        })
    };
}

pub(crate) trait Integer:
    Number + From<bool> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    fn is_true(self) -> bool {
        self != false.into()
    }
}

impl<T> Integer for T where
    T: Number + From<bool> + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>
{
}

pub(crate) fn integer<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    address::<T>(op).or(logical::<T>(op))
}

pub(crate) fn address<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    real::<T>(op).or(bitwise::<T>(op))
}

pub(crate) fn real<T: Number>(op: MPI_Op) -> Option<Kernel> {
    match op {
        _ if !T::IS_KNOWN => None,
        MPI_SUM => kernel!(T, |a, b| a.plus(b)),
        MPI_PROD => kernel!(T, |a, b| a.times(b)),
        MPI_MIN => kernel!(T, |a, b| if a < b { a } else { b }),
        MPI_MAX => kernel!(T, |a, b| if a > b { a } else { b }),
        _ => None,
    }
}

pub(crate) fn logical<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    match op {
        MPI_LAND => kernel!(T, |a, b| (a.is_true() & b.is_true()).into()),
        MPI_LOR => kernel!(T, |a, b| (a.is_true() | b.is_true()).into()),
        MPI_LXOR => kernel!(T, |a, b| (a.is_true() ^ b.is_true()).into()),
        _ => None,
    }
}

pub(crate) fn bitwise<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    match op {
        MPI_BAND => kernel!(T, |a, b| a & b),
        MPI_BOR => kernel!(T, |a, b| a | b),
        MPI_BXOR => kernel!(T, |a, b| a ^ b),
        _ => None,
    }
}

/// A real and an imaginary part.
pub(crate) trait Complex {
    type Part: Number;
}

impl<T: Number> Complex for [T; 2] {
    type Part = T;
}

pub(crate) fn complex<C: Complex>(op: MPI_Op) -> Option<Kernel> {
    match op {
        _ if !C::Part::IS_KNOWN => None,
        MPI_SUM => kernel!([C::Part; 2], |[a, b], [c, d]| [a.plus(c), b.plus(d)]),
        MPI_PROD => kernel!([C::Part; 2], |[a, b], [c, d]| {
            [a.times(c).minus(b.times(d)), a.times(d).plus(b.times(c))]
        }),
        _ => None,
    }
}

/// An element of `MPI_DOUBLE_INT` and its kin.
#[repr(C)]
pub(crate) struct Pair<T> {
    value: T,
    pub(crate) index: c_int,
}

pub(crate) fn pair<T: Number>(op: MPI_Op) -> Option<Kernel> {
    match op {
        _ if !T::IS_KNOWN => None,
        MPI_MINLOC => Some(locate::<T, false>),
        MPI_MAXLOC => Some(locate::<T, true>),
        _ => None,
    }
}

/// Goes field by field, since a pair's padding is not ours to touch.
unsafe fn locate<T: Number, const MAX: bool>(left: *const u8, right: *mut u8, count: usize) {
    for at in 0..count {
        // SAFETY: whoever calls a kernel promises `count` elements on each side.
        unsafe {
            let (left, right) = (left.cast::<Pair<T>>().add(at), right.cast::<Pair<T>>().add(at));
            let read = |pair: *const Pair<T>| {
                (
                    (&raw const (*pair).value).read_unaligned(),
                    (&raw const (*pair).index).read_unaligned(),
                )
            };
            let ((a, i), (b, j)) = (read(left), read(right));
            if (if MAX { a > b } else { a < b }) || (a == b && i < j) {
                (&raw mut (*right).value).write_unaligned(a);
                (&raw mut (*right).index).write_unaligned(i);
            }
        }
    }
}

#[expect(clippy::extra_unused_type_parameters, reason = "named like the other families")]
pub(crate) fn none<T>(_: MPI_Op) -> Option<Kernel> {
    None
}
