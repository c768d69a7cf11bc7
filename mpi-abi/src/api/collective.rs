//! Collectives that only move data.

use coll::{Blocks, Raw};

use crate::abi::*;
use crate::collective::{Call, no_data, out_of_line};
use crate::datatype::{Buffer, Datatype, non_negative, too_large};
use crate::error::Result;
use crate::pointer::Ptr;

/// One block for each rank, each with a length and a displacement of its own.
fn varying(
    call: &Call,
    buffer: Address,
    counts: Ptr<impl Count>,
    displacements: Ptr<impl Count>,
    datatype: MPI_Datatype,
) -> Result<(Raw, Blocks)> {
    let (size, datatype) = (call.size() as c_int, Datatype::committed(datatype)?);
    let (displacements, counts) = (displacements.array(size)?, counts.array(size)?);
    let blocks = || {
        displacements.iter().zip(counts).map(|(at, count)| (at.get().into(), count.get().into()))
    };
    // The buffer that `coll` gets runs from the lowest element that is used to the highest.
    let (mut low, mut high) = (i64::MAX, i64::MIN);
    for (at, count) in blocks() {
        if non_negative(count)? > 0 {
            (low, high) =
                (low.min(at), high.max(i64::checked_add(at, count).ok_or_else(too_large)?));
        }
    }
    let (low, high) = if low < high { (low, high) } else { (0, 0) };
    let all = datatype.elements(buffer, low, high.checked_sub(low).ok_or_else(too_large)?)?;
    let bytes = |at: i64| (at - low) as usize * datatype.layout().size();
    let ranges =
        blocks().map(|(at, count)| if count > 0 { bytes(at)..bytes(at + count) } else { 0..0 });
    Ok((all.into_collective(), Blocks::ranges(ranges)))
}

fn no_blocks() -> (Raw, Blocks) {
    (no_data(), Blocks::default())
}

/// A rank's own block in a gather or a scatter, and the buffer of all. Only the root has the
/// second, and only its own may be in place.
#[inline(always)]
fn rooted<B>(
    is_root: bool,
    own: Buffer,
    all: impl FnOnce() -> Result<B>,
    none: impl FnOnce() -> B,
) -> Result<(Option<Raw>, B)> {
    Ok(if is_root {
        (own.blocks_unless_in_place(1)?, all()?)
    } else {
        (Some(own.blocks(1)?), none())
    })
}

pub(crate) fn barrier(comm: MPI_Comm) -> Result<()> {
    Call::new(comm)?.run_valid(&mut coll::barrier())
}

pub(crate) fn bcast(
    buffer: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let call = Call::new(comm)?;
    let (root, buffer) = (call.root(root)?, Buffer::new(buffer, count, datatype));
    call.run(buffer.blocks(1), no_data, |buffer| coll::broadcast(buffer, root))
}

pub(crate) fn gather(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let (root, all) = (call.root(root)?, Buffer::new(recvbuf, recvcount, recvtype));
    let arguments = rooted(call.is(root), own, || all.blocks(call.size()), no_data);
    call.run(arguments, || (None, no_data()), |(own, all)| coll::gather(own, all, root))
}

pub(crate) fn gatherv(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    displs: Ptr<impl Count>,
    recvtype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let (root, all) = (call.root(root)?, || varying(&call, recvbuf, recvcounts, displs, recvtype));
    let arguments = rooted(call.is(root), own, all, no_blocks);
    call.run(
        arguments,
        || (None, no_blocks()),
        |(own, (all, blocks))| coll::gather_varying(own, all, &blocks, root),
    )
}

pub(crate) fn scatter(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let (root, all) = (call.root(root)?, Buffer::new(sendbuf, sendcount, sendtype));
    let arguments = rooted(call.is(root), own, || all.blocks(call.size()), no_data);
    call.run(arguments, || (None, no_data()), |(own, all)| coll::scatter(all, own, root))
}

pub(crate) fn scatterv(
    sendbuf: Address,
    sendcounts: Ptr<impl Count>,
    displs: Ptr<impl Count>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let (root, all) = (call.root(root)?, || varying(&call, sendbuf, sendcounts, displs, sendtype));
    let arguments = rooted(call.is(root), own, all, no_blocks);
    call.run(
        arguments,
        || (None, no_blocks()),
        |(own, (all, blocks))| coll::scatter_varying(all, &blocks, own, root),
    )
}

pub(crate) fn allgather(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let all = || Buffer::new(recvbuf, recvcount, recvtype).blocks(call.size());
    let arguments = rooted(true, own, all, no_data);
    call.run(arguments, || (None, no_data()), |(own, all)| coll::all_gather(own, all))
}

pub(crate) fn allgatherv(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    displs: Ptr<impl Count>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, own) = (Call::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let all = || varying(&call, recvbuf, recvcounts, displs, recvtype);
    let arguments = rooted(true, own, all, no_blocks);
    call.run(
        arguments,
        || (None, no_blocks()),
        |(own, (all, blocks))| coll::all_gather_varying(own, all, &blocks),
    )
}

pub(crate) fn alltoall(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
) -> Result<()> {
    let (call, sent) = (Call::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let (received, size) = (Buffer::new(recvbuf, recvcount, recvtype), call.size());
    if let Some(sent) = sent.plain_blocks(size)
        && let Some(received) = received.plain_blocks(size)
    {
        return call.run_valid(&mut coll::all_to_all(sent, received));
    }
    out_of_line(move || {
        let arguments =
            sent.blocks_unless_in_place(size).and_then(|sent| Ok((sent, received.blocks(size)?)));
        call.run(
            arguments,
            || (None, no_data()),
            |(sent, received)| coll::all_to_all(sent, received),
        )
    })
}

pub(crate) fn alltoallv(
    sendbuf: Address,
    sendcounts: Ptr<impl Count>,
    sdispls: Ptr<impl Count>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    rdispls: Ptr<impl Count>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
) -> Result<()> {
    let call = Call::new(comm)?;
    let sent =
        (sendbuf != MPI_IN_PLACE).then(|| varying(&call, sendbuf, sendcounts, sdispls, sendtype));
    let received = || varying(&call, recvbuf, recvcounts, rdispls, recvtype);
    let arguments = sent.transpose().and_then(|sent| Ok((sent.unzip(), received()?)));
    call.run(
        arguments,
        || ((None, None), no_blocks()),
        |((input, sent), (output, received))| {
            coll::all_to_all_varying(input, sent.as_ref().unwrap_or(&received), output, &received)
        },
    )
}
