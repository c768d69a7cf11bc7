//! Ordered sets of processes.

use std::sync::Arc;

use pml::Rank;

use crate::abi::*;
use crate::error::{Result, error};
use crate::object::{Object, pooled};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Group {
    /// Each member's rank in the job.
    members: Arc<[Rank]>,
    /// Positions in `members`, sorted by what is there. `None` if position and rank are the same.
    sorted: Option<Arc<[u32]>>,
}

pooled!(Group);

impl Group {
    pub(crate) fn new(members: impl IntoIterator<Item = Rank>) -> Self {
        let members: Arc<[Rank]> = members.into_iter().collect();
        let sorted = members.iter().zip(0..).any(|(rank, at)| rank.0 != at).then(|| {
            let mut sorted: Vec<_> = (0..members.len() as u32).collect();
            sorted.sort_unstable_by_key(|&at| members[at as usize]);
            sorted.into()
        });
        Self { members, sorted }
    }

    pub(crate) fn find(handle: MPI_Group) -> Result<Self> {
        if handle == MPI_GROUP_EMPTY {
            return Ok(Self::new([]));
        }
        Object::cloned(handle.0)
            .ok_or_else(|| error!(MPI_ERR_GROUP, "{:#x} is not a group", handle.0))
    }

    pub(crate) fn members(&self) -> &[Rank] {
        &self.members
    }

    /// The rank here of a process of the job, or `MPI_UNDEFINED`.
    #[inline]
    pub(crate) fn rank_of(&self, process: Rank) -> c_int {
        match &self.sorted {
            None if (process.0 as usize) < self.members.len() => process.0 as c_int,
            None => MPI_UNDEFINED,
            Some(sorted) => self.search(sorted, process),
        }
    }

    #[inline(never)]
    fn search(&self, sorted: &[u32], process: Rank) -> c_int {
        let found = sorted.binary_search_by_key(&process, |&at| self.members[at as usize]);
        found.map_or(MPI_UNDEFINED, |at| sorted[at] as c_int)
    }

    pub(crate) fn has_same_members(&self, other: &Self) -> bool {
        self.members.len() == other.members.len()
            && self.members.iter().all(|&process| other.rank_of(process) != MPI_UNDEFINED)
    }
}
