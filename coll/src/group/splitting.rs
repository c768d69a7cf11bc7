//! A split under way.

use std::fmt;

use pml::{Deadline, Holder};

use super::Group;
use super::entry::{Choice, Entry, GroupBuilder};
use crate::{Collective, Error, InPlace, Request, Result, all_gather, barrier};

type Exchange<H> = Request<H, Collective<Entry, [Entry; 1], Vec<Entry>>>;

/// A [split](Group::start_split) under way, which moves whenever its worker does.
#[must_use = "the other ranks count on this one to get its group"]
pub struct Splitting<H: Holder> {
    builder: GroupBuilder<H>,
    choice: Choice,
    own_side: Exchange<H>,
    other_side: Option<Exchange<H>>,
    /// A death may fail an exchange on some ranks only. This follows them, so nobody passes it
    /// unless all know the new group. Those that fail in it can then revoke that group, rather than
    /// leave the rest waiting there.
    barrier: Request<H, Collective<u8, InPlace, [u8; 0]>>,
}

impl<H: Holder> Splitting<H> {
    pub(super) fn start(parent: &mut Group<H>, choice: Choice) -> Result<Self> {
        Self::new(parent, choice, None)
    }

    pub(super) fn abstain(parent: &mut Group<H>, code: u8) -> Result<Self> {
        Self::new(parent, Choice::default(), Some(code))
    }

    fn new(parent: &mut Group<H>, choice: Choice, abstention: Option<u8>) -> Result<Self> {
        let mut builder = GroupBuilder::new(parent.holder.clone(), &parent.members);
        let own = &mut builder.entry;
        (own.is_member, own.colour) = choice.colour.map_or((0, 0), |colour| (1, colour));
        own.key = choice.key;
        let (own, size, remote) = (*own, parent.size(), parent.remote_size());
        let mut exchange = |count: u32, is_local| {
            let all = all_gather([own], vec![own; count as usize]).with(|form| {
                (form.is_local, form.abstention) = (is_local, abstention.map(|it| it % 32))
            });
            parent.start(all).inspect(|_| parent.sequence.stay_in_lane()).map_err(Error::from)
        };
        let own_side = exchange(size, true)?;
        let other_side = (remote > 0).then(|| exchange(remote, false)).transpose()?;
        Ok(Self { builder, choice, own_side, other_side, barrier: parent.start(barrier())? })
    }

    /// Whether [`wait`](Self::wait) would return at once. It makes no progress.
    pub fn is_over(&self) -> bool {
        self.barrier.is_over()
    }

    /// Waits for the new group, if this rank has one.
    pub fn wait(self) -> Result<Option<Group<H>>> {
        // Any error comes again from the requests.
        let _ = self.barrier.wait_until(Deadline::Never);
        self.finish()
    }

    /// Its stack frame is large, and so is kept from that of the wait.
    #[inline(never)]
    fn finish(self) -> Result<Option<Group<H>>> {
        let Self { builder, choice, own_side, other_side, barrier } = self;
        let (passed, own) = (barrier.wait(), builder.entry);
        let members = |exchange: Exchange<H>| -> Result<_> {
            let mut entries = exchange.wait()?.into_inner().output;
            entries.retain(|it| it.is_member != 0 && it.colour == own.colour);
            entries.retain(|it| !choice.by_host || it.host == own.host);
            entries.sort_by_key(|it| it.key);
            Ok(entries)
        };
        let group = match (members(own_side)?, other_side.map(members).transpose()?) {
            _ if choice.colour.is_none() => None,
            (own_side, None) => Some(builder.build(&own_side, &[])),
            (_, Some(other_side)) if other_side.is_empty() => None,
            (own_side, Some(other_side)) if choice.merges => {
                let mut sides = [own_side, other_side];
                sides.sort_by_key(|side| (side[0].key, side[0].rank));
                Some(builder.build(&sides.concat(), &[]))
            }
            (own_side, Some(other_side)) => Some(builder.build(&own_side, &other_side)),
        };
        match (passed.map_err(Error::from), group) {
            (Err(error), Some(group)) => Err(group.refuse(error)),
            (passed, group) => passed.map(|_| group),
        }
    }
}

impl<H: Holder> fmt::Debug for Splitting<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Splitting").field(&self.choice).finish_non_exhaustive()
    }
}
