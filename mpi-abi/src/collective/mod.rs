//! Collective operations, over point-to-point in a communicator's second context.
//!
//! Each works for any number of ranks, and no transfer of data outlives the call that started it.
//! The algorithms leave failures to [`Collective`]. Once it has failed, their arguments may be
//! empty.

mod call;
mod revoke;
mod tree;

mod allgather;
mod alltoall;
mod barrier;
mod bcast;
mod gather;
mod reduce;

pub(crate) use call::Collective;
pub(crate) use revoke::{revoke_all_failed, revoke_if_failed, revoke_new};

use crate::datatype::Data;

static NO_DATA: Data = Data::EMPTY;

impl Collective {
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

    fn copy(&self, from: &Data, to: &Data) {
        self.attempt(|| self.worker.copy(from, to));
    }

    /// `count` of `blocks`, from number `first` on and round to the start, as one message. The
    /// convertor then does the rotating and packing that these algorithms usually need a
    /// buffer for.
    fn around(&self, blocks: &[Data], first: usize, count: usize) -> Data {
        self.attempt(|| {
            let (before, after) = blocks.split_at(first);
            Data::joined(after.iter().chain(before).take(count).cloned())
        })
    }
}

/// The block of `rank`. There are none if the collective failed before they were found.
fn block(blocks: &[Data], rank: usize) -> &Data {
    blocks.get(rank).unwrap_or(&NO_DATA)
}
