//! One type for `coll`'s groups on both kinds of worker.

use std::ops::Range;

use coll::{Group, RankMap};
use pml::{Handle, Rank, Worker};

use crate::error::Result;
use crate::worker::{AnyWorker, Kind};

pub(crate) enum AnyGroup {
    Exclusive(Group<&'static Worker>),
    Shared(Group<&'static Handle>),
}

/// Evaluates `$body` with `$group` as whichever kind this is.
macro_rules! with_group {
    ($any:expr, $group:ident => $body:expr) => {
        match $any {
            $crate::any_group::AnyGroup::Exclusive($group) => $body,
            $crate::any_group::AnyGroup::Shared($group) => $body,
        }
    };
}
pub(crate) use with_group;

impl AnyGroup {
    /// The group of `ranks` in the well-known `contexts`, made with no communication.
    pub(crate) fn predefined(
        worker: &'static AnyWorker,
        ranks: Range<u32>,
        contexts: u32,
    ) -> Result<Self> {
        fn make<M: pml::Sharing>(
            worker: &Worker<M>,
            ranks: Range<u32>,
            number: u32,
        ) -> Result<Group<&Worker<M>>> {
            let contexts = worker.reserve_well_known_contexts(number).expect("the worker is new");
            Ok(Group::predefined(worker, &RankMap::new(ranks.map(Rank)), contexts)?)
        }
        match &worker.kind {
            Kind::Exclusive(worker) => make(worker, ranks, contexts).map(Self::Exclusive),
            Kind::Shared(worker) => make(worker, ranks, contexts).map(Self::Shared),
        }
    }

    pub(crate) fn split(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        Ok(match self {
            Self::Exclusive(group) => group.split_some(colour, key)?.map(Self::Exclusive),
            Self::Shared(group) => group.split_some(colour, key)?.map(Self::Shared),
        })
    }
}
