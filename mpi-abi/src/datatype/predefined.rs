//! The predefined datatypes of C and C++.

use std::ffi::{c_char, c_long, c_longlong, c_short, c_uint, c_ulong, c_ulonglong, c_ushort};
use std::sync::LazyLock;

use convertor::Layout;
use memoffset::offset_of;

use crate::abi::*;
use crate::kernels::{self, Kernel, LongDouble, Pair};

pub(crate) struct Predefined {
    pub(crate) name: &'static str,
    pub(crate) layout: Layout,
    /// The code for each predefined operation that applies.
    kernels: [Option<Kernel>; OPERATIONS],
}

/// A type's handle and name, what makes its layout, and what finds its kernels.
type Row = (MPI_Datatype, &'static str, fn() -> Layout, fn(MPI_Op) -> Option<Kernel>);

/// The predefined handles of datatypes, and of operations, are a block of this many.
const HANDLES: usize = 256;
const OPERATIONS: usize = 32;

const fn index(handle: MPI_Datatype) -> usize {
    handle.0.wrapping_sub(MPI_DATATYPE_NULL.0)
}

macro_rules! predefined {
    (
        $($family:ident { $($name:ident: $type:ty,)+ })+;
        pairs { $($pair:ident: $value:ty,)+ }
    ) => {
        /// The size of each type that has no gaps; otherwise zero.
        static DENSE_SIZES: [u8; HANDLES] = {
            let mut sizes = [0; HANDLES];
            $($(sizes[index($name)] = size_of::<$type>() as u8;)+)+
            $(if size_of::<Pair<$value>>() == size_of::<$value>() + size_of::<c_int>() {
                sizes[index($pair)] = size_of::<Pair<$value>>() as u8;
            })+
            sizes
        };

        /// The table is built on the heap, since it would not fit a small thread's stack.
        static ALL: LazyLock<Vec<Option<Predefined>>> = LazyLock::new(|| {
            static ROWS: &[Row] = &[
                $($(($name, stringify!($name), Layout::of::<$type>, kernels::$family::<$type>),)+)+
                $(($pair, stringify!($pair), pair::<$value>, kernels::pair::<$value>),)+
            ];
            let mut all: Vec<_> = (0..HANDLES).map(|_| None).collect();
            for &(handle, name, layout, kernel) in ROWS {
                let kernels = std::array::from_fn(|op| kernel(MPI_Op(MPI_OP_NULL.0 + op)));
                all[index(handle)] = Some(Predefined { name, layout: layout(), kernels });
            }
            all
        });
    };
}

predefined! {
    integer {
        MPI_SHORT: c_short,
        MPI_INT: c_int,
        MPI_LONG: c_long,
        MPI_LONG_LONG: c_longlong,
        MPI_UNSIGNED_SHORT: c_ushort,
        MPI_UNSIGNED: c_uint,
        MPI_UNSIGNED_LONG: c_ulong,
        MPI_UNSIGNED_LONG_LONG: c_ulonglong,
        MPI_SIGNED_CHAR: i8,
        MPI_UNSIGNED_CHAR: u8,
        MPI_INT8_T: i8,
        MPI_INT16_T: i16,
        MPI_INT32_T: i32,
        MPI_INT64_T: i64,
        MPI_UINT8_T: u8,
        MPI_UINT16_T: u16,
        MPI_UINT32_T: u32,
        MPI_UINT64_T: u64,
        // The standard gives characters no arithmetic, but other libraries do, and programs use it.
        MPI_CHAR: c_char,
    }
    address {
        MPI_AINT: MPI_Aint,
        MPI_COUNT: MPI_Count,
        MPI_OFFSET: MPI_Offset,
    }
    real {
        MPI_FLOAT: f32,
        MPI_DOUBLE: f64,
        MPI_LONG_DOUBLE: LongDouble,
    }
    complex {
        MPI_C_FLOAT_COMPLEX: [f32; 2],
        MPI_C_DOUBLE_COMPLEX: [f64; 2],
        MPI_C_LONG_DOUBLE_COMPLEX: [LongDouble; 2],
        MPI_CXX_FLOAT_COMPLEX: [f32; 2],
        MPI_CXX_DOUBLE_COMPLEX: [f64; 2],
        MPI_CXX_LONG_DOUBLE_COMPLEX: [LongDouble; 2],
    }
    logical {
        MPI_C_BOOL: u8,
        MPI_CXX_BOOL: u8,
    }
    bitwise {
        MPI_BYTE: u8,
    }
    none {
        MPI_WCHAR: libc::wchar_t,
        MPI_PACKED: u8,
    };
    pairs {
        MPI_FLOAT_INT: f32,
        MPI_DOUBLE_INT: f64,
        MPI_LONG_INT: c_long,
        MPI_2INT: c_int,
        MPI_SHORT_INT: c_short,
        MPI_LONG_DOUBLE_INT: LongDouble,
    }
}

fn pair<T>() -> Layout {
    let index = (offset_of!(Pair<T>, index) as isize, 1, Layout::of::<c_int>());
    Layout::structure([(0, 1, Layout::of::<T>()), index]).expect("a pair is small")
}

impl Predefined {
    #[inline(always)]
    pub(crate) fn find(handle: MPI_Datatype) -> Option<&'static Self> {
        ALL.get(index(handle))?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn kernel(&self, op: MPI_Op) -> Option<Kernel> {
        *self.kernels.get(op.0.wrapping_sub(MPI_OP_NULL.0))?
    }
}

/// The size of a predefined type that has no gaps. For any other handle it is zero.
#[inline(always)]
pub(super) fn dense_size(handle: MPI_Datatype) -> usize {
    DENSE_SIZES.get(index(handle)).map_or(0, |&size| size.into())
}
