//! What the tag of a collective's message says about its sender.
//!
//! Receives accept any tag, so that news of a failure can take the place of data at no cost.

use pml::{Rank, Tag};

use crate::abi::*;
use crate::deaths;
use crate::error::{Error, class_name, error};

/// A job has at most 2²⁴ ranks, and error classes are below 64.
const RANK_BITS: u32 = 24;
const CLASS_MASK: u32 = 0x3f;
const REVOKES: u32 = 1 << 30;

/// Set in the tags of a rank that runs a collective's algorithm for short data.
pub(super) const SHORT_ALGORITHM: u32 = 1 << 31;

/// The tag of a rank's last message on a revoked communicator. It follows the fault, and has a
/// fixed value so that a probe can find it behind other messages.
pub(super) const REVOKED: Tag = Tag(REVOKES);

/// Why a collective failed, in a form that fits a tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fault {
    /// The rank in the job that died, or on which the first error arose.
    pub(super) rank: Rank,
    pub(super) class: c_int,
    /// Whether later collectives on the communicator fail too.
    pub(super) revokes: bool,
}

impl Fault {
    pub(super) fn death(rank: Rank) -> Self {
        Self { rank, class: MPI_ERR_PROC_ABORTED, revokes: true }
    }

    pub(super) fn to_tag(self) -> Tag {
        let class = Some(self.class as u32).filter(|class| (1..=CLASS_MASK).contains(class));
        let class = class.unwrap_or(MPI_ERR_OTHER as u32);
        Tag(self.rank.0 | class << RANK_BITS | if self.revokes { REVOKES } else { 0 })
    }

    /// `None` for a tag that goes with data.
    #[inline]
    pub(super) fn from_tag(Tag(bits): Tag) -> Option<Self> {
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
