//! Ordered sets of processes.

use coll::RankMap;
use pml::Rank;

use crate::abi::*;
use crate::error::{Result, error};
use crate::object::{Object, pooled};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Group(pub(crate) RankMap);

pooled!(Group);

impl Group {
    pub(crate) fn new(members: impl IntoIterator<Item = Rank>) -> Self {
        Self(RankMap::new(members))
    }

    pub(crate) fn find(handle: MPI_Group) -> Result<Self> {
        if handle == MPI_GROUP_EMPTY {
            return Ok(Self::new([]));
        }
        Object::cloned(handle.0)
            .ok_or_else(|| error!(MPI_ERR_GROUP, "{:#x} is not a group", handle.0))
    }

    /// Each member's rank in the job.
    pub(crate) fn members(&self) -> &[Rank] {
        self.0.as_slice()
    }

    /// The rank here of a process of the job, or `MPI_UNDEFINED`.
    #[inline]
    pub(crate) fn rank_of(&self, process: Rank) -> c_int {
        self.0.position(process).map_or(MPI_UNDEFINED, |at| at as c_int)
    }

    pub(crate) fn has_same_members(&self, other: &Self) -> bool {
        self.members().len() == other.members().len()
            && self.members().iter().all(|&process| other.rank_of(process) != MPI_UNDEFINED)
    }
}
