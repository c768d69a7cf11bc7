//! Collectives that only move data.

use coll::{Blocks, Raw};

use crate::abi::*;
use crate::blocks::{self, Varying, no_data};
use crate::collective::{Call, Form, Role, out_of_line};
use crate::datatype::Buffer;
use crate::error::Result;
use crate::pointer::Ptr;

/// A rank's own block in a gather or a scatter, and the buffer of all. Only the root has the
/// second, and only its own may be in place.
#[inline(always)]
fn rooted<B>(
    role: Role,
    own: Buffer,
    all: impl FnOnce() -> Result<B>,
    none: impl FnOnce() -> B,
) -> Result<(Option<Raw>, B)> {
    Ok(match role {
        Role::Both => (own.blocks_unless_in_place(1)?, all()?),
        Role::Member => (Some(own.blocks(1)?), none()),
        Role::Root => (None, all()?),
        Role::Neither => (None, none()),
    })
}

pub(crate) fn barrier(comm: MPI_Comm, form: Form) -> Result<()> {
    Call::new(comm, form)?.run(Ok(()), || (), |()| coll::barrier())
}

pub(crate) fn bcast(
    buffer: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let call = Call::new(comm, form)?;
    let ((root, role), buffer) = (call.root(root)?, Buffer::new(buffer, count, datatype));
    let buffer = if role == Role::Neither { Ok(no_data()) } else { buffer.blocks(1) };
    call.run(buffer, no_data, |buffer| coll::broadcast(buffer, root))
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(sendbuf, sendcount, sendtype));
    let ((root, role), all) = (call.root(root)?, Buffer::new(recvbuf, recvcount, recvtype));
    let arguments = rooted(role, own, || all.blocks(call.blocks()), no_data);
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(sendbuf, sendcount, sendtype));
    let ((root, role), all) = (call.root(root)?, || {
        Varying::new(recvbuf, recvcounts, displs).all(call.blocks(), recvtype)
    });
    let arguments = rooted(role, own, all, blocks::none);
    call.run(
        arguments,
        || (None, blocks::none()),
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(recvbuf, recvcount, recvtype));
    let ((root, role), all) = (call.root(root)?, Buffer::new(sendbuf, sendcount, sendtype));
    let arguments = rooted(role, own, || all.blocks(call.blocks()), no_data);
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(recvbuf, recvcount, recvtype));
    let ((root, role), all) = (call.root(root)?, || {
        Varying::new(sendbuf, sendcounts, displs).all(call.blocks(), sendtype)
    });
    let arguments = rooted(role, own, all, blocks::none);
    call.run(
        arguments,
        || (None, blocks::none()),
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(sendbuf, sendcount, sendtype));
    let all = || Buffer::new(recvbuf, recvcount, recvtype).blocks(call.blocks());
    let arguments = rooted(Role::Both, own, all, no_data);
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
    form: Form,
) -> Result<()> {
    let (call, own) = (Call::new(comm, form)?, Buffer::new(sendbuf, sendcount, sendtype));
    let all = || Varying::new(recvbuf, recvcounts, displs).all(call.blocks(), recvtype);
    let arguments = rooted(Role::Both, own, all, blocks::none);
    call.run(
        arguments,
        || (None, blocks::none()),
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
    form: Form,
) -> Result<()> {
    let (call, sent) = (Call::new(comm, form)?, Buffer::new(sendbuf, sendcount, sendtype));
    let (received, size) = (Buffer::new(recvbuf, recvcount, recvtype), call.blocks());
    if call.is_blocking()
        && let Some(sent) = sent.plain_blocks(size)
        && let Some(received) = received.plain_blocks(size)
    {
        return call.run_now(&mut coll::all_to_all(sent, received));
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
    form: Form,
) -> Result<()> {
    let call = Call::new(comm, form)?;
    let size = call.blocks();
    let sent =
        Varying::new(sendbuf, sendcounts, sdispls).unless_in_place(|it| it.all(size, sendtype));
    all_to_all_varying(&call, sent, Varying::new(recvbuf, recvcounts, rdispls).all(size, recvtype))
}

pub(crate) fn alltoallw(
    sendbuf: Address,
    sendcounts: Ptr<impl Count>,
    sdispls: Ptr<impl Count>,
    sendtypes: Ptr<MPI_Datatype>,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    rdispls: Ptr<impl Count>,
    recvtypes: Ptr<MPI_Datatype>,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let call = Call::new(comm, form)?;
    let (size, sent) = (call.blocks(), Varying::new(sendbuf, sendcounts, sdispls));
    let sent = sent.unless_in_place(|it| it.typed(size, 0..size, sendtypes));
    let received = Varying::new(recvbuf, recvcounts, rdispls).typed(size, 0..size, recvtypes);
    all_to_all_varying(&call, sent, received)
}

fn all_to_all_varying(
    call: &Call,
    sent: Result<Option<(Raw, Blocks)>>,
    received: Result<(Raw, Blocks)>,
) -> Result<()> {
    call.run(
        sent.and_then(|sent| Ok((sent.unzip(), received?))),
        || ((None, None), blocks::none()),
        |((input, sent), (output, received))| {
            coll::all_to_all_varying(input, sent.as_ref().unwrap_or(&received), output, &received)
        },
    )
}
