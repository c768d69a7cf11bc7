//! Collectives that only move data.

use crate::abi::*;
use crate::collective::Collective;
use crate::datatype::{Buffer, Data, Datatype};
use crate::error::Result;
use crate::pointer::Ptr;

/// One block for each rank, one after another.
fn equal(coll: &Collective, Buffer { address, count, datatype }: Buffer) -> Result<Vec<Data>> {
    let datatype = Datatype::committed(datatype)?;
    let block = |rank: i64| datatype.elements(address, rank.saturating_mul(count), count);
    (0..coll.size as i64).map(block).collect()
}

/// One block for each rank, each with a length and a displacement of its own.
fn unequal(
    coll: &Collective,
    buffer: Address,
    counts: Ptr<impl Count>,
    displacements: Ptr<impl Count>,
    datatype: MPI_Datatype,
) -> Result<Vec<Data>> {
    let (size, datatype) = (coll.size as c_int, Datatype::committed(datatype)?);
    let blocks = displacements.array(size)?.iter().zip(counts.array(size)?);
    blocks
        .map(|(at, count)| datatype.elements(buffer, at.get().into(), count.get().into()))
        .collect()
}

/// The arguments of a gather or scatter.
struct Rooted {
    root: usize,
    own: Option<Data>,
    blocks: Vec<Data>,
}

impl Rooted {
    /// Only the root has `blocks`, and only its `own` may be in place.
    fn new(
        coll: &Collective,
        root: c_int,
        own: Buffer,
        blocks: impl FnOnce() -> Result<Vec<Data>>,
    ) -> Result<Self> {
        let root = coll.root(root)?;
        let (own, blocks) = coll.attempt(|| match coll.rank == root {
            true => Ok((own.unless_in_place()?, blocks()?)),
            false => Ok((Some(own.data()?), Vec::new())),
        });
        Ok(Self { root, own, blocks })
    }
}

pub(crate) fn barrier(comm: MPI_Comm) -> Result<()> {
    let coll = Collective::new(comm)?;
    coll.barrier();
    coll.finish()
}

pub(crate) fn bcast(
    buffer: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let coll = Collective::new(comm)?;
    let root = coll.root(root)?;
    coll.bcast(&coll.attempt(|| Buffer::new(buffer, count, datatype).data()), root);
    coll.finish()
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
    let (coll, own) = (Collective::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let blocks = || equal(&coll, Buffer::new(recvbuf, recvcount, recvtype));
    let Rooted { root, own, blocks } = Rooted::new(&coll, root, own, blocks)?;
    coll.gather(own.as_ref(), &blocks, root);
    coll.finish()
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
    let (coll, own) = (Collective::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let blocks = || unequal(&coll, recvbuf, recvcounts, displs, recvtype);
    let Rooted { root, own, blocks } = Rooted::new(&coll, root, own, blocks)?;
    coll.gatherv(own.as_ref(), &blocks, root);
    coll.finish()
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
    let (coll, own) = (Collective::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let blocks = || equal(&coll, Buffer::new(sendbuf, sendcount, sendtype));
    let Rooted { root, own, blocks } = Rooted::new(&coll, root, own, blocks)?;
    coll.scatter(&blocks, own.as_ref(), root);
    coll.finish()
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
    let (coll, own) = (Collective::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let blocks = || unequal(&coll, sendbuf, sendcounts, displs, sendtype);
    let Rooted { root, own, blocks } = Rooted::new(&coll, root, own, blocks)?;
    coll.scatterv(&blocks, own.as_ref(), root);
    coll.finish()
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
    let coll = Collective::new(comm)?;
    let own = coll.attempt(|| Buffer::new(sendbuf, sendcount, sendtype).unless_in_place());
    let blocks = coll.attempt(|| equal(&coll, Buffer::new(recvbuf, recvcount, recvtype)));
    coll.allgather(own.as_ref(), &blocks);
    coll.finish()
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
    let coll = Collective::new(comm)?;
    let own = coll.attempt(|| Buffer::new(sendbuf, sendcount, sendtype).unless_in_place());
    let blocks = coll.attempt(|| unequal(&coll, recvbuf, recvcounts, displs, recvtype));
    coll.allgather(own.as_ref(), &blocks);
    coll.finish()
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
    let coll = Collective::new(comm)?;
    let outgoing = || equal(&coll, Buffer::new(sendbuf, sendcount, sendtype));
    let outgoing = (sendbuf != MPI_IN_PLACE).then(|| coll.attempt(outgoing));
    let blocks = coll.attempt(|| equal(&coll, Buffer::new(recvbuf, recvcount, recvtype)));
    coll.alltoall(outgoing.as_deref(), &blocks);
    coll.finish()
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
    let coll = Collective::new(comm)?;
    let outgoing = || unequal(&coll, sendbuf, sendcounts, sdispls, sendtype);
    let outgoing = (sendbuf != MPI_IN_PLACE).then(|| coll.attempt(outgoing));
    let blocks = coll.attempt(|| unequal(&coll, recvbuf, recvcounts, rdispls, recvtype));
    coll.alltoallv(outgoing.as_deref(), &blocks);
    coll.finish()
}
