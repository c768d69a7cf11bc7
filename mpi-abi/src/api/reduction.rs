//! Collectives that compute.

use coll::Blocks;

use crate::abi::*;
use crate::blocks::no_data;
use crate::collective::{Call, Form, Role, out_of_line};
use crate::datatype::{Buffer, Datatype, non_negative, too_large};
use crate::error::{Result, ensure};
use crate::op::Reduction;
use crate::pointer::Ptr;

/// The input, the output and the operation.
type Arguments = (Option<coll::Raw>, coll::Raw, Reduction);

fn stand_ins(op: MPI_Op) -> Arguments {
    (None, no_data(), Reduction::stand_in(op))
}

/// For a rank that gets a whole result.
fn arguments(sendbuf: Address, output: Buffer, op: MPI_Op) -> Result<Arguments> {
    let reduction = Reduction::new(op, output.datatype, output.count)?;
    let apart = sendbuf != output.address || output.data()?.len() == 0;
    ensure!(apart, MPI_ERR_BUFFER, "the buffers are the same; send from MPI_IN_PLACE");
    let input = Buffer { address: sendbuf, ..output };
    Ok((input.blocks_unless_in_place(1)?, output.blocks(1)?, reduction))
}

pub(crate) fn reduce(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    root: c_int,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let (call, input) = (Call::new(comm, form)?, Buffer::new(sendbuf, count, datatype));
    let ((root, role), output) = (call.root(root)?, Buffer { address: recvbuf, ..input });
    let reduction = || Reduction::new(op, datatype, input.count);
    let arguments = match role {
        Role::Both => arguments(sendbuf, output, op),
        Role::Member => reduction().and_then(|op| Ok((Some(input.blocks(1)?), no_data(), op))),
        Role::Root => reduction().and_then(|op| Ok((None, output.blocks(1)?, op))),
        Role::Neither => Ok(stand_ins(op)),
    };
    call.run(
        arguments,
        || stand_ins(op),
        |(input, output, op)| coll::reduce(input, output, op, root),
    )
}

pub(crate) fn allreduce(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let (call, output) = (Call::new(comm, form)?, Buffer::new(recvbuf, count, datatype));
    // Most calls have plain arrays and a predefined operation, and many are short.
    if call.is_blocking()
        && let Some(op) = &Reduction::predefined(op, datatype)
        && let Some(plain) = output.plain_blocks(1)
        && sendbuf != recvbuf
        && let input = (Buffer { address: sendbuf, ..output }).plain_blocks(1)
        && (input.is_some() || sendbuf == MPI_IN_PLACE)
    {
        return call.run_now(&mut coll::all_reduce(input, plain, op));
    }
    out_of_line(move || {
        let make = |(input, output, op)| coll::all_reduce(input, output, op);
        call.run(arguments(sendbuf, output, op), || stand_ins(op), make)
    })
}

pub(crate) fn scan(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let (call, output) = (Call::new(comm, form)?, Buffer::new(recvbuf, count, datatype));
    call.comm.check_intra()?;
    let make = |(input, output, op)| coll::scan(input, output, op);
    call.run(arguments(sendbuf, output, op), || stand_ins(op), make)
}

pub(crate) fn exscan(
    sendbuf: Address,
    recvbuf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let (call, output) = (Call::new(comm, form)?, Buffer::new(recvbuf, count, datatype));
    call.comm.check_intra()?;
    // Rank 0 gets no result, so it needs no receive buffer. Its only one is never written.
    let arguments = match call.comm.rank() == 0 && sendbuf != MPI_IN_PLACE {
        true => arguments(MPI_IN_PLACE, Buffer { address: sendbuf, ..output }, op),
        false => arguments(sendbuf, output, op),
    };
    call.run(
        arguments,
        || stand_ins(op),
        |(input, output, op)| coll::exclusive_scan(input, output, op),
    )
}

/// For a rank that gets `own` of the `total` elements.
fn scattering(sendbuf: Address, own: Buffer, total: i64, op: MPI_Op) -> Result<Arguments> {
    let reduction = Reduction::new(op, own.datatype, total)?;
    let input = Buffer::new(sendbuf, total, own.datatype).blocks_unless_in_place(1)?;
    let output = if input.is_some() { own } else { Buffer { count: total, ..own } };
    Ok((input, output.blocks(1)?, reduction))
}

pub(crate) fn reduce_scatter(
    sendbuf: Address,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let call = Call::new(comm, form)?;
    let arguments = (|| {
        let counts = recvcounts.array(call.comm.size() as c_int)?;
        let total = counts.iter().try_fold(0_i64, |total, count| {
            total.checked_add(non_negative(count.get())? as i64).ok_or_else(too_large)
        })?;
        let own = Buffer::new(recvbuf, counts[call.comm.rank()].get(), datatype);
        let (arguments, size) =
            (scattering(sendbuf, own, total, op)?, Datatype::find(datatype)?.layout().size());
        Ok((arguments, Blocks::counts(counts.iter().map(|it| it.get().into() as usize * size))))
    })();
    call.run(
        arguments,
        || (stand_ins(op), Blocks::default()),
        |((input, output, op), blocks)| coll::reduce_scatter_varying(input, &blocks, output, op),
    )
}

pub(crate) fn reduce_scatter_block(
    sendbuf: Address,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    datatype: MPI_Datatype,
    op: MPI_Op,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(recvbuf, recvcount, datatype));
    let arguments = scattering(sendbuf, own, own.count.saturating_mul(call.comm.size() as i64), op);
    call.run(
        arguments,
        || stand_ins(op),
        |(input, output, op)| coll::reduce_scatter(input, output, op),
    )
}
