//! Neighbourhood collectives.

use coll::{Blocks, Raw};

use crate::abi::*;
use crate::blocks::{self, Varying};
use crate::collective::{Call, Form};
use crate::datatype::{Buffer, non_negative};
use crate::error::{Result, error};
use crate::pointer::Ptr;
use crate::topology::Slots;

type Side = Result<(Raw, Blocks)>;

/// `sent` and `received` each give a buffer with one block for each neighbour that exists.
fn exchange(
    comm: MPI_Comm,
    form: Form,
    sent: impl FnOnce(&Slots) -> Side,
    received: impl FnOnce(&Slots) -> Side,
) -> Result<()> {
    let call = Call::new(comm, form)?;
    let missing = || error!(MPI_ERR_TOPOLOGY, "the communicator has no topology");
    let topology = call.comm.topology.as_deref().ok_or_else(missing)?;
    call.run(
        sent(&topology.sent).and_then(|sent| Ok((sent, received(&topology.received)?))),
        || (blocks::none(), blocks::none()),
        |((input, sent), (output, received))| {
            coll::neighbour_exchange_varying(input, &sent, output, &received, &topology.neighbours)
        },
    )
}

/// Blocks of the buffer's count that are `stride` such blocks apart. With a stride of zero, every
/// neighbour gets the same.
fn equal(Buffer { address, count, datatype }: Buffer, stride: i64) -> impl FnOnce(&Slots) -> Side {
    move |slots| {
        let step = non_negative(count).map(|_| count * stride)?;
        let starts = slots.used.iter().map(|&slot| step.saturating_mul(slot as i64));
        blocks::in_elements(address, starts.map(|at| (at, count)), datatype)
    }
}

fn varying(
    blocks: Varying<impl Count, impl Count>,
    datatype: MPI_Datatype,
) -> impl FnOnce(&Slots) -> Side {
    move |slots| blocks.some(slots.count, slots.used.iter().copied(), datatype)
}

fn typed(
    blocks: Varying<impl Count, impl Count>,
    datatypes: Ptr<MPI_Datatype>,
) -> impl FnOnce(&Slots) -> Side {
    move |slots| blocks.typed(slots.count, slots.used.iter().copied(), datatypes)
}

pub(crate) fn neighbor_allgather(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let sent = equal(Buffer::new(sendbuf, sendcount, sendtype), 0);
    exchange(comm, form, sent, equal(Buffer::new(recvbuf, recvcount, recvtype), 1))
}

pub(crate) fn neighbor_allgatherv(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcounts: Ptr<impl Count>,
    rdispls: Ptr<impl Count>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let sent = equal(Buffer::new(sendbuf, sendcount, sendtype), 0);
    exchange(comm, form, sent, varying(Varying::new(recvbuf, recvcounts, rdispls), recvtype))
}

pub(crate) fn neighbor_alltoall(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    comm: MPI_Comm,
    form: Form,
) -> Result<()> {
    let sent = equal(Buffer::new(sendbuf, sendcount, sendtype), 1);
    exchange(comm, form, sent, equal(Buffer::new(recvbuf, recvcount, recvtype), 1))
}

pub(crate) fn neighbor_alltoallv(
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
    let sent = varying(Varying::new(sendbuf, sendcounts, sdispls), sendtype);
    exchange(comm, form, sent, varying(Varying::new(recvbuf, recvcounts, rdispls), recvtype))
}

pub(crate) fn neighbor_alltoallw(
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
    let sent = typed(Varying::new(sendbuf, sendcounts, sdispls), sendtypes);
    exchange(comm, form, sent, typed(Varying::new(recvbuf, recvcounts, rdispls), recvtypes))
}
