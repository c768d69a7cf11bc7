//! The predefined operations. Each function here is one of the standard's families of datatypes,
//! and gives the code for the operations that apply to it.

mod number;

use bytemuck::{Pod, Zeroable};
use coll::op::{BitAnd, BitOr, BitXor, Commutative, Max, Min, Operator, Product, Sum};
use half::f16;

use self::number::Real;
pub(crate) use self::number::{LongDouble, Quad};
use crate::abi::*;

/// [`Operator::combine`] for one operation on packed elements of one datatype.
pub(crate) type Kernel = unsafe fn(left: *const u8, right: *const u8, out: *mut u8, len: usize);

macro_rules! kernel {
    ($type:ty, |$left:pat_param, $right:pat_param| $result:expr) => {
        kernel!($type, Commutative(|$left: $type, $right: $type| -> $type { $result }))
    };
    ($type:ty, $operator:expr) => {
        Some(|left, right, out, len| {
            let operator = $operator;
            // SAFETY: whoever calls a kernel promises the same.
            unsafe { Operator::<$type>::combine(&operator, left, right, out, len) }
        })
    };
}

/// The operations on one of the types that Rust has too.
pub(crate) trait Primitive: Pod + PartialEq {
    fn arithmetic(op: MPI_Op) -> Option<Kernel>;
}

pub(crate) trait Integer: Primitive + From<bool> {
    fn bitwise(op: MPI_Op) -> Option<Kernel>;

    fn is_true(self) -> bool {
        self != false.into()
    }
}

macro_rules! implement {
    ($trait:ident::$function:ident for [$($type:ty),+] $operators:tt) => {$(
        impl $trait for $type {
            fn $function(op: MPI_Op) -> Option<Kernel> {
                implement!(op, $type, $operators)
            }
        }
    )+};
    ($op:ident, $type:ty, { $($name:ident => $operator:ident),+ }) => {
        match $op {
            $($name => kernel!($type, $operator),)+
            _ => None,
        }
    };
}

implement!(Primitive::arithmetic for [i8, i16, i32, i64, i128, u8, u16, u32, u64, f16, f32, f64] {
    MPI_SUM => Sum, MPI_PROD => Product, MPI_MIN => Min, MPI_MAX => Max
});
implement!(Integer::bitwise for [i8, i16, i32, i64, i128, u8, u16, u32, u64] {
    MPI_BAND => BitAnd, MPI_BOR => BitOr, MPI_BXOR => BitXor
});

/// The operations on a type that is computed in software.
fn software<T: Real + PartialOrd>(op: MPI_Op) -> Option<Kernel> {
    match op {
        _ if !T::IS_KNOWN => None,
        MPI_SUM => kernel!(T, |a, b| a.plus(b)),
        MPI_PROD => kernel!(T, |a, b| a.times(b)),
        MPI_MIN => kernel!(T, |a, b| if is_nan(a) || a < b { a } else { b }),
        MPI_MAX => kernel!(T, |a, b| if is_nan(a) || a > b { a } else { b }),
        _ => None,
    }
}

fn is_nan(value: impl PartialOrd) -> bool {
    value.partial_cmp(&value).is_none()
}

impl Primitive for LongDouble {
    fn arithmetic(op: MPI_Op) -> Option<Kernel> {
        software::<Self>(op)
    }
}

impl Primitive for Quad {
    fn arithmetic(op: MPI_Op) -> Option<Kernel> {
        software::<Self>(op)
    }
}

pub(crate) fn integer<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    address::<T>(op).or_else(|| logical::<T>(op))
}

pub(crate) fn address<T: Integer>(op: MPI_Op) -> Option<Kernel> {
    T::arithmetic(op).or_else(|| T::bitwise(op))
}

pub(crate) fn real<T: Primitive>(op: MPI_Op) -> Option<Kernel> {
    T::arithmetic(op)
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
    T::bitwise(op)
}

/// A real and an imaginary part.
pub(crate) trait Complex {
    type Part: Real;
}

impl<T: Real> Complex for [T; 2] {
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

/// An element of `MPI_DOUBLE_INT` and its kin, as C lays it out.
#[repr(C)]
pub(crate) struct Pair<T, I> {
    value: T,
    pub(crate) index: I,
}

/// The same without its padding, as it is in a message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct PackedPair<T, I>(T, I);

pub(crate) fn pair<T: Pod + PartialOrd, I: Pod + PartialOrd>(op: MPI_Op) -> Option<Kernel> {
    /// The one whose value `wins`, or of equal values the one with the lower index.
    #[inline(always)]
    fn locate<T: Pod + PartialOrd, I: Pod + PartialOrd>(
        left: PackedPair<T, I>,
        right: PackedPair<T, I>,
        wins: fn(&T, &T) -> bool,
    ) -> PackedPair<T, I> {
        let (PackedPair(a, i), PackedPair(b, j)) = (left, right);
        if wins(&a, &b) || (a == b && i < j) { left } else { right }
    }
    match op {
        _ if size_of::<T>() == size_of::<LongDouble>() && !LongDouble::IS_KNOWN => None,
        MPI_MINLOC => kernel!(PackedPair<T, I>, |a, b| locate(a, b, T::lt)),
        MPI_MAXLOC => kernel!(PackedPair<T, I>, |a, b| locate(a, b, T::gt)),
        _ => None,
    }
}

#[expect(clippy::extra_unused_type_parameters, reason = "named like the other families")]
pub(crate) fn none<T>(_: MPI_Op) -> Option<Kernel> {
    None
}
