//! Collectives that only move data.

use crate::abi::*;
use crate::collective::Team;
use crate::datatype::{Buffer, Data, Datatype};
use crate::error::Result;
use crate::pointer::Ptr;

/// One block for each rank, one after another.
fn equal(team: &Team, Buffer { address, count, datatype }: Buffer) -> Result<Vec<Data>> {
    let datatype = Datatype::committed(datatype)?;
    let block = |rank: i64| datatype.elements(address, rank.saturating_mul(count), count);
    (0..team.size as i64).map(block).collect()
}

/// One block for each rank, each with a length and a place of its own.
fn unequal(
    team: &Team,
    buffer: Address,
    counts: Ptr<impl Count>,
    places: Ptr<impl Count>,
    datatype: MPI_Datatype,
) -> Result<Vec<Data>> {
    let (size, datatype) = (team.size as c_int, Datatype::committed(datatype)?);
    let blocks = places.array(size)?.iter().zip(counts.array(size)?);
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
        team: &Team,
        root: c_int,
        own: Buffer,
        blocks: impl FnOnce() -> Result<Vec<Data>>,
    ) -> Result<Self> {
        let root = team.root(root)?;
        let (own, blocks) = team.attempt(|| match team.rank == root {
            true => Ok((own.unless_in_place()?, blocks()?)),
            false => Ok((Some(own.data()?), Vec::new())),
        });
        Ok(Self { root, own, blocks })
    }
}

pub(crate) fn barrier(comm: MPI_Comm) -> Result<()> {
    let team = Team::new(comm)?;
    team.barrier();
    team.finish()
}

pub(crate) fn bcast(
    buffer: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let team = Team::new(comm)?;
    let root = team.root(root)?;
    team.bcast(&team.attempt(|| Buffer::new(buffer, count, datatype).data()), root);
    team.finish()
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
    let (team, own) = (Team::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let blocks = || equal(&team, Buffer::new(recvbuf, recvcount, recvtype));
    let Rooted { root, own, blocks } = Rooted::new(&team, root, own, blocks)?;
    team.gather(own.as_ref(), &blocks, root);
    team.finish()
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
    let (team, own) = (Team::new(comm)?, Buffer::new(sendbuf, sendcount, sendtype));
    let blocks = || unequal(&team, recvbuf, recvcounts, displs, recvtype);
    let Rooted { root, own, blocks } = Rooted::new(&team, root, own, blocks)?;
    team.gatherv(own.as_ref(), &blocks, root);
    team.finish()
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
    let (team, own) = (Team::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let blocks = || equal(&team, Buffer::new(sendbuf, sendcount, sendtype));
    let Rooted { root, own, blocks } = Rooted::new(&team, root, own, blocks)?;
    team.scatter(&blocks, own.as_ref(), root);
    team.finish()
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
    let (team, own) = (Team::new(comm)?, Buffer::new(recvbuf, recvcount, recvtype));
    let blocks = || unequal(&team, sendbuf, sendcounts, displs, sendtype);
    let Rooted { root, own, blocks } = Rooted::new(&team, root, own, blocks)?;
    team.scatterv(&blocks, own.as_ref(), root);
    team.finish()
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
    let team = Team::new(comm)?;
    let own = team.attempt(|| Buffer::new(sendbuf, sendcount, sendtype).unless_in_place());
    let blocks = team.attempt(|| equal(&team, Buffer::new(recvbuf, recvcount, recvtype)));
    team.allgather(own.as_ref(), &blocks);
    team.finish()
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
    let team = Team::new(comm)?;
    let own = team.attempt(|| Buffer::new(sendbuf, sendcount, sendtype).unless_in_place());
    let blocks = team.attempt(|| unequal(&team, recvbuf, recvcounts, displs, recvtype));
    team.allgather(own.as_ref(), &blocks);
    team.finish()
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
    let team = Team::new(comm)?;
    let outgoing = || equal(&team, Buffer::new(sendbuf, sendcount, sendtype));
    let outgoing = (sendbuf != MPI_IN_PLACE).then(|| team.attempt(outgoing));
    let blocks = team.attempt(|| equal(&team, Buffer::new(recvbuf, recvcount, recvtype)));
    team.alltoall(outgoing.as_deref(), &blocks);
    team.finish()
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
    let team = Team::new(comm)?;
    let outgoing = || unequal(&team, sendbuf, sendcounts, sdispls, sendtype);
    let outgoing = (sendbuf != MPI_IN_PLACE).then(|| team.attempt(outgoing));
    let blocks = team.attempt(|| unequal(&team, recvbuf, recvcounts, rdispls, recvtype));
    team.alltoallv(outgoing.as_deref(), &blocks);
    team.finish()
}
