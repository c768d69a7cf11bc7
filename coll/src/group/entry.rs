//! What ranks tell each other when they make a group, and the group that comes of it.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use pml::{ContextBlock, Holder, Rank, Reservation, Tag};

use super::Group;
use crate::error::Fault;
use crate::members::{Members, Resources};
use crate::{Result, tag};

/// One rank's arguments for a split.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Choice {
    pub(super) colour: Option<u32>,
    pub(super) key: i32,
    pub(super) by_host: bool,
    /// Whether two sides become one.
    pub(super) merges: bool,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) host: [u8; 16],
    /// The rank in the job.
    pub(super) rank: u32,
    block: ContextBlock,
    /// Zero for a rank that is in none of the new groups.
    pub(super) is_member: u32,
    /// In an entry that is [missing](Self::missing), the fault.
    pub(super) colour: u32,
    pub(super) key: i32,
}

impl Entry {
    /// Stands for a rank that has not been heard from, because of `fault`.
    pub(super) fn missing(Rank(rank): Rank, fault: Fault) -> Self {
        Self { rank, colour: tag::of_fault(Fault { revokes: false, ..fault }).0, ..Self::zeroed() }
    }

    /// The fault of the first of `entries` that is missing.
    pub(super) fn check(entries: &[Self]) -> Result<()> {
        let missing = entries.iter().find(|entry| entry.is_member == 0);
        missing.and_then(|it| tag::fault(Tag(it.colour))).map_or(Ok(()), |fault| Err(fault.into()))
    }
}

/// This rank's side of a group that is being made.
pub(super) struct GroupBuilder<H> {
    holder: H,
    contexts: Reservation,
    resources: Arc<Resources>,
    pub(super) entry: Entry,
}

impl<H: Holder> GroupBuilder<H> {
    pub(super) fn new(holder: H, parent: &Members) -> Self {
        let (contexts, resources) = (holder.worker().reserve_contexts(), parent.resources.clone());
        let (host, block) = (resources.host, contexts.block());
        let Rank(rank) = parent.own_job_rank();
        let entry = Entry { host, rank, block, is_member: 1, colour: 0, key: 0 };
        Self { holder, contexts, resources, entry }
    }

    /// The group of `own_side`, among which is this rank. It is an intergroup unless `other_side`
    /// is empty.
    pub(super) fn build(self, own_side: &[Entry], other_side: &[Entry]) -> Group<H> {
        let routes = own_side.iter().chain(other_side).map(|it| (Rank(it.rank), it.block));
        let members = Members::new(routes, (Rank(self.entry.rank), self.contexts), self.resources);
        let mut group = Group::new(self.holder, members, other_side.len());
        group.set_hosts(&Vec::from_iter(own_side.iter().map(|entry| entry.host)));
        group
    }
}
