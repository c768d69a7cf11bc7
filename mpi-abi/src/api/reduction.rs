//! Collectives that compute.

use crate::abi::*;
use crate::collective::Collective;
use crate::datatype::too_large;
use crate::error::{Result, ensure, error};
use crate::object::Object;
use crate::op::{Callback, Reduction, UserOp};
use crate::pointer::Ptr;
use crate::runtime;

/// A rank whose arguments are bad still takes part, so that the others hear of it.
fn reduction(coll: &Collective, op: MPI_Op, datatype: MPI_Datatype, count: i64) -> Reduction {
    let valid = coll.attempt(|| Reduction::new(op, datatype, count).map(Some));
    valid.unwrap_or_else(|| Reduction::empty(op))
}

/// Checks both buffers of a rank that gets a whole result, and says where its input is.
fn input(op: &Reduction, sendbuf: Address, recvbuf: Address) -> Result<Address> {
    let is_empty = op.data(recvbuf)?.len() == 0;
    let apart = is_empty || sendbuf != recvbuf;
    ensure!(apart, MPI_ERR_BUFFER, "the buffers are the same; send from MPI_IN_PLACE");
    if sendbuf == MPI_IN_PLACE { Ok(recvbuf) } else { op.data(sendbuf).map(|_| sendbuf) }
}

pub(crate) fn reduce(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let coll = Collective::new(comm)?;
    let (root, op) = (coll.root(root)?, reduction(&coll, op, datatype, count.into()));
    let input =
        if coll.rank == root { coll.attempt(|| input(&op, sendbuf, recvbuf)) } else { sendbuf };
    coll.reduce(&op, input, recvbuf, root);
    coll.finish()
}

pub(crate) fn allreduce(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
) -> Result<()> {
    let coll = Collective::new(comm)?;
    let op = reduction(&coll, op, datatype, count.into());
    coll.allreduce(&op, coll.attempt(|| input(&op, sendbuf, recvbuf)), recvbuf);
    coll.finish()
}

pub(crate) fn reduce_scatter(
    sendbuf: Address,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
) -> Result<()> {
    let coll = Collective::new(comm)?;
    let counts = coll.attempt(|| recvcounts.array(coll.size as c_int));
    reduce_in_parts(coll, sendbuf, recvbuf, counts.iter().map(|it| it.get().into()), datatype, op)
}

pub(crate) fn reduce_scatter_block(
    sendbuf: Address,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
) -> Result<()> {
    let coll = Collective::new(comm)?;
    let counts = std::iter::repeat_n(recvcount.into(), coll.size);
    reduce_in_parts(coll, sendbuf, recvbuf, counts, datatype, op)
}

fn reduce_in_parts(
    coll: Collective,
    sendbuf: Address,
    recvbuf: Address,
    counts: impl Iterator<Item = i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
) -> Result<()> {
    let starts = coll.attempt(|| {
        let mut starts = vec![0_i64];
        for (rank, count) in counts.enumerate() {
            ensure!(count >= 0, MPI_ERR_COUNT, "a count is negative");
            starts.push(starts[rank].checked_add(count).ok_or_else(too_large)?);
        }
        Ok(starts)
    });
    let op = reduction(&coll, op, datatype, starts.last().copied().unwrap_or(0));
    let own_count = || starts[coll.rank + 1] - starts[coll.rank];
    let own = coll.attempt(|| op.datatype.elements(recvbuf, 0, own_count()));
    let input = if sendbuf == MPI_IN_PLACE { recvbuf } else { sendbuf };
    coll.reduce_scatter(&op, input, &starts, &own);
    coll.finish()
}

pub(crate) fn reduce_local(
    inbuf: Address,
    inoutbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
) -> Result<()> {
    let (worker, op) = (&runtime::get()?.worker, Reduction::new(op, datatype, count.into())?);
    let (left, right) = (op.workspace(worker, inbuf)?, op.workspace(worker, inoutbuf)?);
    op.copy(worker, inbuf, left.address)?;
    op.copy(worker, inoutbuf, right.address)?;
    op.apply(&left, &right);
    op.copy(worker, right.address, inoutbuf)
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
    let freed = Object::<UserOp>::free(op.get()?.0);
    ensure!(freed, MPI_ERR_OP, "that is not an operation that the program has made");
    op.set(MPI_OP_NULL)
}
