//! Reduction operations, apart from the collectives that use them.

use crate::abi::*;
use crate::datatype::Buffer;
use crate::error::{Result, ensure, error};
use crate::object::Object;
use crate::op::{self, Callback, Op, UserOp};
use crate::pointer::Ptr;
use crate::runtime;

pub(crate) fn reduce_local(
    inbuf: Address,
    inoutbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
) -> Result<()> {
    op::reduce_local(&runtime::get()?.worker, op, Buffer::new(inbuf, count, datatype), inoutbuf)
}

pub(crate) fn op_create(
    function: Option<impl Into<Callback>>,
    commute: c_int,
    op: Ptr<MPI_Op>,
) -> Result<()> {
    runtime::get()?;
    let function = function.ok_or_else(|| error!(MPI_ERR_ARG, "the function is null"))?.into();
    op.cell()?.set(MPI_Op(Object::new(UserOp { function, commutes: commute != 0 })?.handle()));
    Ok(())
}

pub(crate) fn op_free(op: Ptr<MPI_Op>) -> Result<()> {
    runtime::get()?;
    if let Op::Predefined(name) = Op::find(op.get()?)? {
        return Err(error!(MPI_ERR_OP, "{name} is predefined, and cannot be freed"));
    }
    let freed = Object::<UserOp>::free(op.get()?.0);
    ensure!(freed, MPI_ERR_OP, "the operation has been freed already");
    op.set(MPI_OP_NULL)
}

pub(crate) fn op_commutative(op: MPI_Op, commute: Ptr<c_int>) -> Result<()> {
    let commutes = match Op::find(op)? {
        Op::Predefined(_) => !op::is_for_windows(op),
        Op::User(user) => user.commutes,
    };
    commute.set(commutes.into())
}
