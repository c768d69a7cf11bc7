//! Collective operations, over point-to-point in a communicator's second context.
//!
//! Each works for any number of ranks, and no transfer outlives the call that started it.

mod allgather;
mod alltoall;
mod barrier;
mod bcast;
mod gather;
mod reduce;
mod tree;

use crate::abi::*;
use crate::comm::CommRef;
use crate::datatype::Data;
use crate::error::{Result, error};
use crate::link::Link;
use crate::runtime;
use crate::transfer::Transfer;

/// A communicator's ranks, as one of them sees them during a collective.
pub(crate) struct Team {
    pub(crate) link: &'static Link,
    pub(crate) comm: CommRef,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Team {
    pub(crate) fn new(comm: MPI_Comm) -> Result<Self> {
        let (link, comm) = runtime::enter(comm)?;
        Ok(Self { link, rank: comm.rank(), size: comm.size(), comm })
    }

    pub(crate) fn root(&self, root: c_int) -> Result<usize> {
        let size = self.size;
        let valid = usize::try_from(root).ok().filter(|&root| root < size);
        valid.ok_or_else(|| {
            error!(MPI_ERR_ROOT, "there is no rank {root} in a communicator of {size}")
        })
    }

    /// The rank that is `distance` after this one, round the ring.
    fn ahead(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    /// 1, 2, 4 and so on, below the number of ranks.
    fn doublings(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|round| 1 << round)
    }

    fn send(&self, to: usize, data: &Data) -> Result<()> {
        Ok(self.link.send(self.comm.collective_dest(to), data)?)
    }

    fn recv(&self, from: usize, data: &Data) -> Result<()> {
        Ok(self.link.recv(self.comm.collective_source(from), data).map(drop)?)
    }

    fn isend(&self, to: usize, data: &Data) -> Transfer {
        self.link.isend(self.comm.collective_dest(to), data)
    }

    fn irecv(&self, from: usize, data: &Data) -> Transfer {
        self.link.irecv(Some(self.comm.collective_source(from)), data)
    }

    fn exchange(&self, to: usize, outgoing: &Data, from: usize, incoming: &Data) -> Result<()> {
        let receive = self.irecv(from, incoming);
        receive.wait_after(self.link.send(self.comm.collective_dest(to), outgoing))?;
        Ok(())
    }
}

/// Starts all of `transfers`, and waits for all, even after an error.
fn wait_all(transfers: impl Iterator<Item = Transfer>) -> Result<()> {
    let mut outcome = Ok(());
    for transfer in transfers.collect::<Vec<_>>() {
        outcome = outcome.and(transfer.wait().map(drop));
    }
    Ok(outcome?)
}

/// `count` of `blocks`, from number `first` on and round to the start, as one message. The
/// convertor then does the rotating and packing that these algorithms usually need a buffer for.
fn around(blocks: &[Data], first: usize, count: usize) -> Result<Data> {
    let (before, after) = blocks.split_at(first);
    Ok(Data::joined(after.iter().chain(before).take(count).cloned())?)
}
