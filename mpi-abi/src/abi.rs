//! The types and constants of the standard ABI, under the standard's names.

#![expect(non_camel_case_types)]

pub(crate) use std::ffi::c_int;
use std::ptr;

pub(crate) use constants::*;
use memoffset::offset_of;
use static_assertions::const_assert_eq;

#[expect(dead_code, reason = "the table is the whole ABI")]
mod constants {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

pub(crate) type MPI_Aint = i64;
pub(crate) type MPI_Count = i64;
pub(crate) type MPI_Offset = i64;

/// A `void *` or a function pointer, which may also be one of the standard's small sentinels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Address(pub(crate) usize);

impl Address {
    pub(crate) fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    #[inline]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    #[inline]
    pub(crate) fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }
}

/// What is an `int` in a function, and 64 bits wide in its large-count form.
pub(crate) trait Count: Copy + From<c_int> + TryFrom<usize> + Into<i64> + 'static {
    /// `MPI_UNDEFINED` if there is no number, or it does not fit.
    fn or_undefined(number: Option<usize>) -> Self {
        number.and_then(|number| number.try_into().ok()).unwrap_or(MPI_UNDEFINED.into())
    }
}

impl Count for c_int {}
impl Count for MPI_Count {}

/// `MPI_User_function`, or its large-count form.
pub(crate) type UserFunction<N> = unsafe extern "C" fn(Address, Address, &mut N, &mut MPI_Datatype);

macro_rules! handles {
    ($($name:ident)+) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(crate) usize);
    )+};
}

handles! {
    MPI_Comm MPI_Datatype MPI_Errhandler MPI_File MPI_Group MPI_Info MPI_Message MPI_Op MPI_Request
    MPI_Session MPI_Win MPI_T_cvar_handle MPI_T_enum MPI_T_pvar_handle MPI_T_pvar_session
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(crate) struct MPI_Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    /// A `u64` that is only as aligned as an `int`.
    pub(crate) len: [u8; 8],
    pub(crate) cancelled: c_int,
    pub(crate) spare: [c_int; 2],
}

const_assert_eq!(size_of::<MPI_Status>(), 32);
const_assert_eq!(align_of::<MPI_Status>(), 4);
const_assert_eq!(offset_of!(MPI_Status, error), 8);
// Only on 64-bit systems does a count fit an address, and is `MPI_Aint` as defined above.
const_assert_eq!(size_of::<MPI_Count>(), size_of::<usize>());

impl MPI_Status {
    /// What a null or inactive request gives.
    pub(crate) const EMPTY: Self = Self::new(MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    /// What a receive from `MPI_PROC_NULL` gives.
    pub(crate) const PROC_NULL: Self = Self::new(MPI_PROC_NULL, MPI_ANY_TAG, 0);
    pub(crate) const CANCELLED: Self = Self { cancelled: 1, ..Self::EMPTY };

    #[inline]
    pub(crate) const fn new(source: c_int, tag: c_int, len: usize) -> Self {
        Self {
            source,
            tag,
            error: MPI_SUCCESS,
            len: len.to_ne_bytes(),
            cancelled: 0,
            spare: [0; 2],
        }
    }

    /// The bytes received.
    pub(crate) fn len(&self) -> usize {
        usize::from_ne_bytes(self.len)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled != 0
    }
}
