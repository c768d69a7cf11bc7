//! Ordered sets of processes.

use coll::RankMap;
use pml::Rank;

use crate::abi::*;
use crate::error::{Result, error};
use crate::object::{Object, pooled};
use crate::pointer::Ptr;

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

    pub(crate) fn contains(&self, process: Rank) -> bool {
        self.0.position(process).is_some()
    }

    /// The rank in the job of the member with this `rank`.
    pub(crate) fn member(&self, rank: i64) -> Result<Rank> {
        let size = self.members().len();
        let found = self.members().get(rank as usize).copied();
        found.ok_or_else(|| error!(MPI_ERR_RANK, "there is no rank {rank} in a group of {size}"))
    }

    /// The members that `other` lacks, in their order.
    pub(crate) fn without(&self, other: &Self) -> impl Iterator<Item = Rank> {
        self.members().iter().copied().filter(|&process| !other.contains(process))
    }

    /// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`.
    pub(crate) fn compare(&self, other: &Self) -> c_int {
        let is_similar = || {
            self.members().len() == other.members().len() && self.without(other).next().is_none()
        };
        match self == other {
            true => MPI_IDENT,
            false if is_similar() => MPI_SIMILAR,
            false => MPI_UNEQUAL,
        }
    }

    /// Gives the program a handle to it.
    pub(crate) fn give(self, handle: Ptr<MPI_Group>) -> Result<()> {
        handle.cell()?.set(match self.members() {
            [] => MPI_GROUP_EMPTY,
            _ => MPI_Group(Object::new(self)?.handle()),
        });
        Ok(())
    }
}
