//! Reduction operations.

mod handle;

use std::sync::Mutex;
use std::{ptr, slice};

use coll::op::Operator;
use convertor::{Layout, Shape};
use static_assertions::assert_impl_all;

pub(crate) use self::handle::{Callback, Op, UserOp, is_for_windows};
use crate::abi::*;
use crate::datatype::{Buffer, Datatype, Predefined, Retained, too_large};
use crate::error::{Result, ensure, error};
use crate::kernels::Kernel;
use crate::object::Object;
use crate::threads::lock;
use crate::worker::{AnyWorker, zeroed};

/// About the most bytes that are laid out for a call of the program's function, or that
/// `MPI_Reduce_local` holds, at a time.
const PIECE: usize = 32 << 10;

/// An operation on packed elements of some datatype.
pub(crate) struct Reduction {
    code: Code,
    /// The bytes in an element.
    element: usize,
}

// A collective that outlasts its call takes its reduction to the progress thread.
assert_impl_all!(Reduction: Send);

enum Code {
    Predefined(Kernel),
    User(Box<UserCode>),
}

struct UserCode {
    op: UserOp,
    /// The function may ask about the datatype after the program has freed it.
    datatype: Retained,
    /// Whether packed elements are laid out as the datatype says.
    is_dense: bool,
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
        Self::predefined(op, datatype).map_or_else(|| Self::general(op, datatype, count), Ok)
    }

    #[inline(always)]
    pub(crate) fn predefined(op: MPI_Op, datatype: MPI_Datatype) -> Option<Self> {
        let datatype = Predefined::find(datatype)?;
        Some(Self { code: Code::Predefined(datatype.kernel(op)?), element: datatype.size })
    }

    fn general(op: MPI_Op, handle: MPI_Datatype, count: i64) -> Result<Self> {
        let datatype = Datatype::committed(handle)?;
        let name = match Op::find(op)? {
            Op::User(user) => return Self::of_user(user, datatype.retain(handle), count),
            Op::Predefined(name) => name,
        };
        ensure!(!is_for_windows(op), MPI_ERR_OP, "{name} applies to windows, not to reductions");
        let (kernel, element) = (datatype.kernel(op), datatype.layout().size());
        let kernel =
            kernel.ok_or_else(|| error!(MPI_ERR_OP, "{name} does not apply to {datatype}"));
        Ok(Self { code: Code::Predefined(kernel?), element })
    }

    fn of_user(op: UserOp, datatype: Retained, count: i64) -> Result<Self> {
        let (layout, element) = (datatype.layout(), datatype.layout().size());
        let most = PIECE / layout.extent().unsigned_abs().max(element).max(1);
        let count = most.min(count.try_into().unwrap_or(0)).max(1);
        let is_dense = layout.at(0, 2)?.contiguous() == Some(0);
        let operands = Mutex::new([Operand::new(layout, count)?, Operand::new(layout, count)?]);
        let code = Code::User(Box::new(UserCode { op, datatype, is_dense, operands }));
        Ok(Self { code, element })
    }

    /// Stands in for a reduction with bad arguments. It commutes if `op` does, so that its messages
    /// take the same way as on the other ranks.
    #[cold]
    pub(crate) fn stand_in(op: MPI_Op) -> Self {
        let valid = Self::new(op, MPI_BYTE, 0).or_else(|_| Self::new(MPI_BOR, MPI_BYTE, 0));
        valid.expect("MPI_BOR applies to bytes")
    }
}

/// `right = left op right`, element by element. `right` has the count and the datatype of `left`.
pub(crate) fn reduce_local(
    worker: &AnyWorker,
    op: MPI_Op,
    left: Buffer,
    right: Address,
) -> Result<()> {
    let (addresses, count) = ([left.address, right], left.count as usize);
    let (lefts, rights) =
        (worker.packer(&left.data()?), worker.packer(&Buffer { address: right, ..left }.data()?));
    let (total, is_on_host) =
        (lefts.shape().packed_len(), !lefts.is_on_device() && !rights.is_on_device());
    if let Some(user) = Object::<UserOp>::cloned(op.0).filter(|_| is_on_host) {
        let extent = Datatype::find(left.datatype)?.layout().extent();
        // SAFETY: they are the program's buffers.
        unsafe { user.call(addresses, count, (left.datatype, extent)) };
        return Ok(());
    }
    let reduction = Reduction::new(op, left.datatype, left.count)?;
    if is_on_host && lefts.shape().contiguous().is_some() {
        // SAFETY: they are the program's buffers, and the result replaces one of them.
        unsafe { reduction.combine(left.address.as_ptr(), right.as_ptr(), right.as_ptr(), total) };
        return Ok(());
    }
    let piece = total.min(PIECE.next_multiple_of(reduction.element.max(1)));
    let (mut left, mut right) = (zeroed(piece)?, zeroed(piece)?);
    for at in (0..total).step_by(piece.max(1)) {
        let len = piece.min(total - at);
        lefts.read(at, &mut left[..len]).and(rights.read(at, &mut right[..len]))?;
        let out = right.as_mut_ptr();
        // SAFETY: both hold whole elements, and the result replaces one of them.
        unsafe { reduction.combine(left.as_ptr(), out, out, len) };
        rights.write(at, &right[..len])?;
    }
    Ok(())
}

// SAFETY: a kernel is an operator's code, and the program's function writes only its second
// operand.
unsafe impl Operator<u8> for Reduction {
    #[inline]
    fn commutes(&self) -> bool {
        !matches!(&self.code, Code::User(user) if !user.op.commutes)
    }

    /// A program's function may use its thread's state, and expects aligned operands.
    #[inline]
    fn runs_on_arrival(&self) -> bool {
        matches!(self.code, Code::Predefined(_))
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
        let ([left, right], datatype) = (packed, (self.datatype.handle(), element as isize));
        if self.is_dense && left != out {
            // SAFETY: as the caller promises, and the function writes only its second operand.
            return unsafe {
                ptr::copy(right, out, if right == out { 0 } else { total });
                self.op.call([left, out.cast_const()].map(Address::of), total / element, datatype);
            };
        }
        let operands = &*lock(&self.operands);
        let (origins, piece) =
            (operands.each_ref().map(|it| it.origin), operands[0].shape.packed_len());
        for at in (0..total).step_by(piece) {
            let len = piece.min(total - at);
            // SAFETY: the operands have room for a piece, which is too short to need an extent.
            unsafe {
                for (operand, packed) in operands.iter().zip(packed) {
                    operand.shape.unpack(0, slice::from_raw_parts(packed.add(at), len));
                }
                self.op.call(origins, len / element, (self.datatype.handle(), 0));
                operands[1].shape.pack(0, slice::from_raw_parts_mut(out.add(at), len));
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
