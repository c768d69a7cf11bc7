//! What the handle of an operation stands for.

use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::object::{Object, pooled};

pub(crate) enum Op {
    /// One of the standard's, with its name.
    Predefined(&'static str),
    User(UserOp),
}

macro_rules! named {
    ($($name:ident)+) => { &[$(($name, stringify!($name))),+] };
}

const PREDEFINED: &[(MPI_Op, &str)] = named! {
    MPI_SUM MPI_PROD MPI_MIN MPI_MAX MPI_MINLOC MPI_MAXLOC MPI_BAND MPI_BOR MPI_BXOR
    MPI_LAND MPI_LOR MPI_LXOR MPI_REPLACE MPI_NO_OP
};

impl Op {
    pub(crate) fn find(handle: MPI_Op) -> Result<Self> {
        ensure!(handle != MPI_OP_NULL, MPI_ERR_OP, "the operation is MPI_OP_NULL");
        let predefined = || PREDEFINED.iter().find(|(op, _)| *op == handle);
        let found = Object::cloned(handle.0).map(Self::User);
        found
            .or_else(|| predefined().map(|(_, name)| Self::Predefined(name)))
            .ok_or_else(|| error!(MPI_ERR_OP, "the handle is not an operation, or has been freed"))
    }
}

/// Whether only one-sided communication may use it. Such an operation keeps one of its operands.
pub(crate) fn is_for_windows(op: MPI_Op) -> bool {
    matches!(op, MPI_REPLACE | MPI_NO_OP)
}

/// The function of an operation that the program has made.
#[derive(Clone, Copy)]
pub(crate) enum Callback {
    Int(UserFunction<c_int>),
    Large(UserFunction<MPI_Count>),
}

impl From<UserFunction<c_int>> for Callback {
    fn from(function: UserFunction<c_int>) -> Self {
        Self::Int(function)
    }
}

impl From<UserFunction<MPI_Count>> for Callback {
    fn from(function: UserFunction<MPI_Count>) -> Self {
        Self::Large(function)
    }
}

/// An operation that the program has made.
#[derive(Clone, Copy)]
pub(crate) struct UserOp {
    pub(crate) function: Callback,
    pub(crate) commutes: bool,
}

pooled!(UserOp);

impl UserOp {
    /// `right = left op right` for `count` elements that lie `extent` apart.
    ///
    /// # Safety
    ///
    /// Both are host memory that holds as many elements of `datatype`.
    pub(super) unsafe fn call(
        self,
        [left, right]: [Address; 2],
        count: usize,
        (datatype, extent): (MPI_Datatype, isize),
    ) {
        let most = c_int::MAX as usize;
        for first in (0..count).step_by(most) {
            let offset = extent.wrapping_mul(first as isize);
            let (left, right) = (left.offset(offset), right.offset(offset));
            let (mut len, mut datatype) = (most.min(count - first) as c_int, datatype);
            // SAFETY: the program gave the function for this, and both hold `len` elements.
            unsafe {
                match self.function {
                    Callback::Int(call) => call(left, right, &mut len, &mut datatype),
                    Callback::Large(call) => call(left, right, &mut len.into(), &mut datatype),
                }
            }
        }
    }
}
