//! Making groups from others.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use pml::{ContextBlock, Holder, Rank, Reservation};

use super::Group;
use crate::members::Members;
use crate::{Cause, Error, InPlace, RankMap, Result, all_gather};

/// The well-known contexts in which the world is made.
const FIRST_CONTEXTS: u32 = 0;

/// What a rank tells the others when a group is made.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    host: [u8; 16],
    /// The colour plus one, or zero for none.
    colour: u64,
    key: i32,
    block: ContextBlock,
}

/// # Making groups
///
/// Each of these is a collective of the group that it starts from.
impl<H: Holder> Group<H> {
    /// All ranks of the job, in their order. Every rank calls it. Each call makes a new group, so a
    /// library can have its own.
    pub fn world(holder: H) -> Result<Self> {
        let (me, size) = (holder.worker().rank(), holder.worker().size());
        let contexts =
            holder.worker().reserve_well_known_contexts(FIRST_CONTEXTS).ok_or_else(|| {
                let why = "another thread is making the world, or an earlier attempt has failed";
                Error::local(me, Cause::Other, why)
            })?;
        Self::predefined(holder, &RankMap::new((0..size).map(Rank)), contexts)?.duplicate()
    }

    /// The same ranks, with messages and collectives of their own.
    pub fn duplicate(&mut self) -> Result<Self> {
        self.split(0, 0)
    }

    /// The ranks that pass the same `colour`, ordered by `key` and then by their ranks here.
    pub fn split(&mut self, colour: u32, key: i32) -> Result<Self> {
        self.split_some(Some(colour), key).map(|it| it.expect("it has a colour"))
    }

    /// A split in which a rank with no colour gets no group.
    pub fn split_some(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.divide(colour, key, |own, other| own.colour == other.colour)
    }

    /// The ranks on this host. Containers with networks of their own count as separate hosts.
    pub fn split_by_host(&mut self) -> Result<Self> {
        let part = self.divide(Some(0), 0, |own, other| own.host == other.host)?;
        Ok(part.expect("it has a colour"))
    }

    /// The group of `ranks`, in that order, or `None` on any other rank. Every rank of this group
    /// passes the same list. For several groups at once, [split](Self::split).
    pub fn subset(&mut self, ranks: &[Rank]) -> Result<Option<Self>> {
        let (me, size) = (self.members.own_job_rank(), self.size());
        let is_valid =
            BTreeSet::from_iter(ranks.iter().filter(|it| it.0 < size)).len() == ranks.len();
        if !is_valid {
            let why = format!("the list repeats a rank, or has one outside a group of {size}");
            return Err(self.refuse(Error::local(me, Cause::InvalidRank, why).revoking()));
        }
        let position = ranks.iter().position(|&rank| rank == self.rank());
        let part = self.split_some(position.map(|_| 0), position.unwrap_or(0) as i32)?;
        let listed = ranks.iter().map(|rank| self.members.job_rank(rank.0 as usize));
        match part {
            Some(part) if !part.members().as_slice().iter().copied().eq(listed) => Err(
                part.refuse(Error::local(me, Cause::Mismatch, "the ranks passed different lists"))
            ),
            part => Ok(part),
        }
    }

    /// Takes part in any of these collectives so as to make it fail, as
    /// [`Collective::abstain`](crate::Collective::abstain) does.
    pub fn abstain_from_split(&mut self, code: u8) -> Error {
        let refused = self.run(&mut all_gather(InPlace, [0_u8; 0]).abstain(code));
        refused.expect_err("it abstained")
    }

    /// Learns which members share a host, unless that is known or makes no difference. Only a
    /// [predefined](Self::predefined) group has to, and only once.
    #[inline]
    pub fn find_hosts(&mut self) -> Result<()> {
        if self.knows_hosts { Ok(()) } else { self.exchange_hosts() }
    }

    #[cold]
    fn exchange_hosts(&mut self) -> Result<()> {
        let entries =
            self.exchange(self.entry(None, 0, &self.holder.worker().reserve_contexts()))?;
        self.set_hosts(&Vec::from_iter(entries.iter().map(|entry| entry.host)));
        Ok(())
    }

    pub(super) fn entry(&self, colour: Option<u32>, key: i32, contexts: &Reservation) -> Entry {
        let colour = colour.map_or(0, |it| u64::from(it) + 1);
        Entry { host: self.members.resources.host, colour, key, block: contexts.block() }
    }

    fn exchange(&mut self, own: Entry) -> Result<Vec<Entry>> {
        let mut entries = vec![own; self.members.size()];
        self.all_gather(InPlace, &mut entries).map(|()| entries)
    }

    fn divide(
        &mut self,
        colour: Option<u32>,
        key: i32,
        belongs: impl Fn(&Entry, &Entry) -> bool,
    ) -> Result<Option<Self>> {
        let contexts = self.holder.worker().reserve_contexts();
        let own = self.entry(colour, key, &contexts);
        let entries = self.exchange(own)?;
        let part = colour.map(|_| {
            let mut part =
                Vec::from_iter(entries.into_iter().enumerate().filter(|(_, it)| belongs(&own, it)));
            part.sort_by_key(|(_, entry)| entry.key);
            self.part(&part, contexts)
        });
        // A death may fail the call on some ranks only. Nobody passes this barrier until all have
        // made the new group, so those that fail can revoke it rather than leave the rest waiting.
        if let Err(error) = self.barrier() {
            part.inspect(|part| part.revoke_for(error.rank(), error.cause()));
            return Err(error);
        }
        Ok(part)
    }

    /// The group of these members, among which is this rank with its `contexts`.
    pub(super) fn part(&self, entries: &[(usize, Entry)], contexts: Reservation) -> Self {
        let routes = entries.iter().map(|(member, it)| (self.members.job_rank(*member), it.block));
        let own = (self.members.own_job_rank(), contexts);
        let members = Members::new(routes, own, Arc::clone(&self.members.resources));
        let mut part = Self::new(self.holder.clone(), members);
        part.set_hosts(&Vec::from_iter(entries.iter().map(|(_, entry)| entry.host)));
        part
    }
}
