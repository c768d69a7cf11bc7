//! Reduction operations.

use convertor::Layout;

use crate::abi::*;
use crate::datatype::{Data, Datatype, non_negative, too_large};
use crate::error::{Result, error};
use crate::kernels::Kernel;
use crate::object::{Object, pooled};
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

enum Code {
    Predefined(Kernel),
    User(UserOp),
}

/// An operation on vectors of some length and datatype.
pub(crate) struct Reduction {
    code: Code,
    handle: MPI_Datatype,
    pub(crate) datatype: Datatype,
    count: usize,
}

/// A vector in host memory, laid out as its datatype says: the program's, or one of our own.
#[derive(Default)]
pub(crate) struct Vector {
    pub(crate) address: Address,
    pub(crate) data: Data,
    _storage: Vec<u128>,
}

impl Reduction {
    pub(crate) fn new(op: MPI_Op, handle: MPI_Datatype, count: i64) -> Result<Self> {
        let (count, datatype) = (non_negative(count)?, Datatype::committed(handle)?);
        let code = match (Object::cloned(op.0), &datatype) {
            (Some(user), _) => Some(Code::User(user)),
            (None, Datatype::Predefined(predefined)) => {
                (predefined.kernel)(op).map(Code::Predefined)
            }
            (None, Datatype::Derived(_)) => None,
        };
        let misfit = || error!(MPI_ERR_OP, "{:#x} is not an operation on this datatype", op.0);
        Ok(Self { code: code.ok_or_else(misfit)?, handle, datatype, count })
    }

    /// Stands in for a reduction with bad arguments. It has no elements, but commutes if `op` does,
    /// so that its messages take the same way as on the other ranks.
    #[cold]
    pub(crate) fn empty(op: MPI_Op) -> Self {
        let empty = Self::new(op, MPI_BYTE, 0).or_else(|_| Self::new(MPI_BOR, MPI_BYTE, 0));
        empty.expect("MPI_BOR applies to bytes")
    }

    pub(crate) fn commutes(&self) -> bool {
        !matches!(self.code, Code::User(UserOp { commutes: false, .. }))
    }

    /// The vector in one of the program's buffers.
    pub(crate) fn data(&self, buffer: Address) -> Result<Data> {
        self.datatype.elements(buffer, 0, self.count as i64)
    }

    pub(crate) fn scratch(&self) -> Result<Vector> {
        let layout = self.datatype.layout();
        let (low, len) = room_for(layout, self.count).ok_or_else(too_large)?;
        // Displacement zero gets the alignment that `malloc` would give it.
        let word = size_of::<u128>();
        let slack = low.rem_euclid(word as isize);
        let len = len.checked_add(slack as usize).ok_or_else(too_large)?;
        let mut storage = zeroed::<u128>(len.div_ceil(word))?;
        let address = Address::of(storage.as_mut_ptr()).offset(slack - low);
        let data = Data::new(layout, address, self.count)?;
        Ok(Vector { address, data, _storage: storage })
    }

    /// Somewhere to work on the vector at `buffer`: there, unless that is on a device.
    pub(crate) fn workspace(&self, worker: &AnyWorker, buffer: Address) -> Result<Vector> {
        let data = self.data(buffer)?;
        match worker.device_of(&data) {
            Some(_) => self.scratch(),
            None => Ok(Vector { address: buffer, data, _storage: Vec::new() }),
        }
    }

    /// Copies one vector to another, unless they are the same.
    pub(crate) fn copy(&self, worker: &AnyWorker, from: Address, to: Address) -> Result<()> {
        if from == to { Ok(()) } else { worker.copy(&self.data(from)?, &self.data(to)?) }
    }

    /// `right = left op right`, element by element.
    pub(crate) fn apply(&self, left: &Vector, right: &Vector) {
        match self.code {
            // SAFETY: both hold `count` elements of the type that the kernel is for.
            Code::Predefined(kernel) => unsafe {
                kernel(left.address.as_ptr(), right.address.as_ptr(), self.count);
            },
            Code::User(UserOp { function, .. }) => {
                let most = c_int::MAX as usize;
                for first in (0..self.count).step_by(most) {
                    let offset = self.datatype.layout().extent().wrapping_mul(first as isize);
                    let (left, right) = (left.address.offset(offset), right.address.offset(offset));
                    let (mut len, mut handle) =
                        (most.min(self.count - first) as c_int, self.handle);
                    // SAFETY: the program gave the function for this, and both hold `len` elements.
                    unsafe {
                        match function {
                            Callback::Int(call) => call(left, right, &mut len, &mut handle),
                            Callback::Large(call) => {
                                call(left, right, &mut len.into(), &mut handle)
                            }
                        }
                    }
                }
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
