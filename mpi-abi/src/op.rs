//! Reduction operations.

use std::slice;
use std::sync::Mutex;

use coll::op::Operator;
use convertor::{Layout, Shape};

use crate::abi::*;
use crate::datatype::{Data, Datatype, Predefined, too_large};
use crate::error::{Result, error};
use crate::kernels::Kernel;
use crate::object::{Object, pooled};
use crate::threads::lock;
use crate::worker::{AnyWorker, zeroed};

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

/// About the most bytes that are laid out for a call of the program's function, or that
/// `MPI_Reduce_local` holds, at a time.
const PIECE: usize = 32 << 10;

/// An operation on packed elements of some datatype.
pub(crate) struct Reduction {
    code: Code,
    /// The bytes in an element.
    element: usize,
}

enum Code {
    Predefined(Kernel),
    User(Box<UserCode>),
}

struct UserCode {
    op: UserOp,
    datatype: MPI_Datatype,
    operands: Mutex<[Operand; 2]>,
}

/// Room for some elements, laid out as their datatype says.
struct Operand {
    origin: Address,
    shape: Shape,
    _storage: Vec<u128>,
}

impl Operand {
    fn new(layout: &Layout, count: usize) -> Result<Self> {
        let (low, len) = room_for(layout, count).ok_or_else(too_large)?;
        // Displacement zero gets the alignment that `malloc` would give it.
        let word = size_of::<u128>();
        let slack = low.rem_euclid(word as isize);
        let len = len.checked_add(slack as usize).ok_or_else(too_large)?;
        let mut storage = zeroed::<u128>(len.div_ceil(word))?;
        let origin = Address::of(storage.as_mut_ptr()).offset(slack - low);
        Ok(Self { origin, shape: layout.at(origin.0, count)?, _storage: storage })
    }
}

impl Reduction {
    /// For vectors of up to about `count` elements.
    pub(crate) fn new(op: MPI_Op, datatype: MPI_Datatype, count: i64) -> Result<Self> {
        Self::predefined(op, datatype).map_or_else(|| Self::of_user(op, datatype, count), Ok)
    }

    #[inline(always)]
    pub(crate) fn predefined(op: MPI_Op, datatype: MPI_Datatype) -> Option<Self> {
        let datatype = Predefined::find(datatype)?;
        Some(Self { code: Code::Predefined(datatype.kernel(op)?), element: datatype.layout.size() })
    }

    fn of_user(op: MPI_Op, handle: MPI_Datatype, count: i64) -> Result<Self> {
        let datatype = Datatype::committed(handle)?;
        let misfit = || error!(MPI_ERR_OP, "{:#x} is not an operation on this datatype", op.0);
        let (op, layout) = (Object::cloned(op.0).ok_or_else(misfit)?, datatype.layout());
        let most = PIECE / layout.extent().unsigned_abs().max(layout.size()).max(1);
        let count = most.min(count.try_into().unwrap_or(0)).max(1);
        let operands = Mutex::new([Operand::new(layout, count)?, Operand::new(layout, count)?]);
        let code = Code::User(Box::new(UserCode { op, datatype: handle, operands }));
        Ok(Self { code, element: layout.size() })
    }

    /// Stands in for a reduction with bad arguments. It commutes if `op` does, so that its messages
    /// take the same way as on the other ranks.
    #[cold]
    pub(crate) fn stand_in(op: MPI_Op) -> Self {
        let valid = Self::new(op, MPI_BYTE, 0).or_else(|_| Self::new(MPI_BOR, MPI_BYTE, 0));
        valid.expect("MPI_BOR applies to bytes")
    }

    /// `right = left op right`, element by element.
    pub(crate) fn apply(&self, worker: &AnyWorker, left: &Data, right: &Data) -> Result<()> {
        let (total, left, right) = (left.len(), worker.packer(left), worker.packer(right));
        let piece = total.min(PIECE.next_multiple_of(self.element.max(1)));
        let (mut lefts, mut rights) = (zeroed(piece)?, zeroed(piece)?);
        for at in (0..total).step_by(piece.max(1)) {
            let len = piece.min(total - at);
            left.read(at, &mut lefts[..len]).and(right.read(at, &mut rights[..len]))?;
            let out = rights.as_mut_ptr();
            // SAFETY: both hold whole elements, and the result replaces one of them.
            unsafe { self.combine(lefts.as_ptr(), out, out, len) };
            right.write(at, &rights[..len])?;
        }
        Ok(())
    }
}

// SAFETY: a kernel is an operator's code, and the program's function works on copies.
unsafe impl Operator<u8> for Reduction {
    #[inline]
    fn commutes(&self) -> bool {
        !matches!(&self.code, Code::User(user) if !user.op.commutes)
    }

    #[inline]
    fn element_len(&self) -> usize {
        self.element
    }

    #[inline]
    unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, len: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match &self.code {
                Code::Predefined(kernel) => kernel(left, right, out, len),
                Code::User(user) => user.combine([left, right], out, len, self.element),
            }
        }
    }
}

impl UserCode {
    /// # Safety
    ///
    /// As for [`Operator::combine`], with elements of `element` bytes.
    unsafe fn combine(&self, packed: [*const u8; 2], out: *mut u8, total: usize, element: usize) {
        let operands = &*lock(&self.operands);
        let ([left, right], piece) = (operands, operands[0].shape.packed_len());
        for at in (0..total).step_by(piece) {
            let len = piece.min(total - at);
            let (mut count, mut datatype) = ((len / element) as c_int, self.datatype);
            // SAFETY: the operands have room for a piece, which the program gave its function for.
            unsafe {
                for (operand, packed) in operands.iter().zip(packed) {
                    operand.shape.unpack(0, slice::from_raw_parts(packed.add(at), len));
                }
                match self.op.function {
                    Callback::Int(call) => {
                        call(left.origin, right.origin, &mut count, &mut datatype)
                    }
                    Callback::Large(call) => {
                        call(left.origin, right.origin, &mut count.into(), &mut datatype)
                    }
                }
                right.shape.pack(0, slice::from_raw_parts_mut(out.add(at), len));
            }
        }
    }
}

/// The lowest displacement, and the length, of memory that holds `count` elements with their
/// padding, which a user's operation may well copy. `None` if it would be too large.
fn room_for(layout: &Layout, count: usize) -> Option<(isize, usize)> {
    let (data, lower_bound, extent) = (layout.true_bounds(), layout.lower_bound(), layout.extent());
    let last = extent.checked_mul(count.saturating_sub(1).try_into().ok()?)?;
    let low = data.start.min(lower_bound).checked_add(last.min(0))?;
    let high = data.end.max(lower_bound + extent).checked_add(last.max(0))?;
    Some((low, high.checked_sub(low)? as usize))
}
