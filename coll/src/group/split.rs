//! Making groups from others, with all of their ranks taking part.

use std::collections::BTreeSet;

use pml::{Holder, Rank};

use super::Group;
use super::entry::Choice;
use super::splitting::Splitting;
use crate::{Cause, Error, RankMap, Result};

/// The well-known contexts in which the world is made.
const FIRST_CONTEXTS: u32 = 0;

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
        let part = self.split_some(Some(colour), key)?;
        part.ok_or_else(|| self.no_other_side())
    }

    /// A split in which a rank with no colour gets no group. Nor does one whose colour the other
    /// side of an intergroup lacks.
    pub fn split_some(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.start_split(colour, key)?.wait()
    }

    /// Starts a split without waiting for it.
    pub fn start_split(&mut self, colour: Option<u32>, key: i32) -> Result<Splitting<H>> {
        Splitting::start(self, Choice { colour, key, ..Choice::default() })
    }

    /// The ranks on this host. Containers with networks of their own count as separate hosts.
    pub fn split_by_host(&mut self) -> Result<Self> {
        let part = self.split_some_by_host(Some(0), 0)?;
        part.ok_or_else(|| self.no_other_side())
    }

    /// A [split](Self::split_some) that also keeps the ranks of different hosts apart.
    pub fn split_some_by_host(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        Splitting::start(self, Choice { colour, key, by_host: true, ..Choice::default() })?.wait()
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
            Some(part) if !part.own_side().iter().copied().eq(listed) => Err(
                part.refuse(Error::local(me, Cause::Mismatch, "the ranks passed different lists"))
            ),
            part => Ok(part),
        }
    }

    /// Both sides of an intergroup as an ordinary one. Each rank of a side passes the same
    /// `is_high`, and a side that passes `true` comes second if the other does not.
    pub fn merge(&mut self, is_high: bool) -> Result<Self> {
        let choice = Choice { colour: Some(0), key: is_high.into(), merges: true, by_host: false };
        Splitting::start(self, choice)?.wait().map(|it| it.expect("it has a colour"))
    }

    /// Starts this rank's part in any of these collectives so as to make it fail, as
    /// [`Collective::abstain`](crate::Collective::abstain) does.
    pub fn abstain_from_split(&mut self, code: u8) -> Result<Splitting<H>> {
        Splitting::abstain(self, code)
    }

    /// Learns which members share a host, unless that is known or makes no difference. Only a
    /// [predefined](Self::predefined) group has to, and only once.
    #[inline]
    pub fn find_hosts(&mut self) -> Result<()> {
        if self.knows_hosts { Ok(()) } else { self.exchange_hosts() }
    }

    #[cold]
    fn exchange_hosts(&mut self) -> Result<()> {
        let mut hosts = vec![[0; 16]; self.members.size()];
        self.all_gather([self.members.resources.host], &mut hosts)?;
        self.set_hosts(&hosts);
        Ok(())
    }

    fn no_other_side(&self) -> Error {
        let why = "no rank of the other side belongs with this one";
        Error::local(self.members.own_job_rank(), Cause::Mismatch, why)
    }
}
