//! Why collectives fail, and how the tag of a collective's message says so.
//!
//! Receives accept any tag, so that news of a failure can take the place of data at no cost.

use std::sync::OnceLock;

use pml::{Rank, Tag};

use crate::abi::*;
use crate::deaths;
use crate::error::{Error, class_name, error};

/// A job has at most 2²⁴ ranks, and error classes are below 64.
const RANK_BITS: u32 = 24;
const CLASS_MASK: u32 = 0x3f;
const REVOKES: u32 = 1 << 30;

/// Set in the tags of a rank that runs a collective's algorithm for short data.
pub(crate) const SHORT_ALGORITHM: u32 = 1 << 31;

/// The tag of a rank's last message on a revoked communicator. It follows the fault, and has a
/// fixed value so that a probe can find it behind other messages.
pub(crate) const REVOKED: Tag = Tag(REVOKES);

/// Why a collective failed, in a form that fits a tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fault {
    /// The rank in the job that died, or on which the first error arose.
    pub(crate) rank: Rank,
    pub(crate) class: c_int,
    /// Whether later collectives on the communicator fail too.
    pub(crate) revokes: bool,
}

impl Fault {
    pub(crate) fn death(rank: Rank) -> Self {
        Self { rank, class: MPI_ERR_PROC_ABORTED, revokes: true }
    }

    pub(crate) fn to_tag(self) -> Tag {
        let class = Some(self.class as u32).filter(|class| (1..=CLASS_MASK).contains(class));
        let class = class.unwrap_or(MPI_ERR_OTHER as u32);
        Tag(self.rank.0 | class << RANK_BITS | if self.revokes { REVOKES } else { 0 })
    }

    /// `None` for a tag that goes with data.
    #[inline]
    pub(crate) fn from_tag(Tag(bits): Tag) -> Option<Self> {
        let (rank, class) = (Rank(bits % (1 << RANK_BITS)), bits >> RANK_BITS & CLASS_MASK);
        (class != 0).then_some(Self { rank, class: class as c_int, revokes: bits & REVOKES != 0 })
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(Fault { rank, class, revokes }: Fault) -> Self {
        let name = class_name(class).unwrap_or("an error");
        if class == MPI_ERR_PROC_ABORTED {
            deaths::record(rank);
            error!(class, "lost {rank}, so collectives on this communicator cannot complete")
        } else if revokes {
            error!(class, "{rank} had {name}, so collectives on this communicator cannot complete")
        } else {
            error!(class, "the collective failed on {rank} with {name}")
        }
    }
}

/// What has gone wrong with the collectives of one communicator on this rank.
pub(crate) struct Failures {
    revoked: OnceLock<Fault>,
    /// The first failure of a single collective.
    failed: OnceLock<Fault>,
    /// How many deaths had been reported when the communicator was made.
    earlier_deaths: usize,
}

impl Failures {
    pub(crate) fn new() -> Self {
        Self { revoked: OnceLock::new(), failed: OnceLock::new(), earlier_deaths: deaths::count() }
    }

    #[inline]
    pub(crate) fn revoked(&self) -> Option<Fault> {
        self.revoked.get().copied()
    }

    pub(crate) fn note_failure(&self, fault: Fault) {
        let _ = self.failed.set(fault);
    }

    /// Records that the communicator is revoked, and says whether that is new.
    pub(crate) fn revoke(&self, fault: Fault) -> bool {
        self.revoked.set(fault).is_ok()
    }

    pub(crate) fn first_failure(&self) -> Option<Fault> {
        self.failed.get().copied()
    }

    pub(crate) fn earlier_deaths(&self) -> usize {
        self.earlier_deaths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fault_survives_its_tag() {
        for &(class, _) in ERROR_CLASSES.iter().filter(|it| (1..=MPI_ERR_ABI).contains(&it.0)) {
            for (rank, revokes) in [(0, true), ((1 << RANK_BITS) - 1, false)] {
                let fault = Fault { rank: Rank(rank), class, revokes };
                assert_eq!(Fault::from_tag(Tag(fault.to_tag().0 | SHORT_ALGORITHM)), Some(fault));
            }
        }
        for tag in [Tag(0), Tag(SHORT_ALGORITHM), REVOKED] {
            assert_eq!(Fault::from_tag(tag), None);
        }
    }
}
