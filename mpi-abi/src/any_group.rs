//! One type for `coll`'s groups on both kinds of worker.

use std::ops::Range;

use coll::{Bootstrap, Group, RankMap, Splitting};
use pml::{Handle, Rank, Tag, Worker};

use crate::error::Result;
use crate::worker::{AnyWorker, Kind, with_worker};

/// Groups and splits are boxed, or their copies would overflow a small stack in unoptimised code.
pub(crate) enum AnyGroup {
    Exclusive(Box<Group<&'static Worker>>),
    Shared(Box<Group<&'static Handle>>),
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

pub(crate) enum AnySplitting {
    Exclusive(Box<Splitting<&'static Worker>>),
    Shared(Box<Splitting<&'static Handle>>),
}

macro_rules! any_of {
    ($any:ident, $generic:ident) => {
        impl From<$generic<&'static Worker>> for $any {
            fn from(exclusive: $generic<&'static Worker>) -> Self {
                Self::Exclusive(Box::new(exclusive))
            }
        }

        impl From<$generic<&'static Handle>> for $any {
            fn from(shared: $generic<&'static Handle>) -> Self {
                Self::Shared(Box::new(shared))
            }
        }
    };
}

any_of!(AnyGroup, Group);
any_of!(AnySplitting, Splitting);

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
            Kind::Exclusive(worker) => make(worker, ranks, contexts).map(Self::from),
            Kind::Shared(worker) => make(worker, ranks, contexts).map(Self::from),
        }
    }

    pub(crate) fn create(
        worker: &'static AnyWorker,
        parent: &Bootstrap,
        members: &RankMap,
        tag: Tag,
    ) -> Result<Self> {
        with_worker!(&worker.kind, it => Ok(Group::create(it, parent, members, tag)?.into()))
    }

    /// Makes the group of `members` and connects it. Only its `leader` has `remote`.
    pub(crate) fn create_intergroup(
        worker: &'static AnyWorker,
        parent: &Bootstrap,
        (members, leader): (&RankMap, Rank),
        remote: Option<Rank>,
        tag: Tag,
    ) -> Result<Self> {
        with_worker!(&worker.kind, it => {
            let decline = |error: &_| _ = remote.map(|to| parent.decline(&it, to, tag, error));
            let mut side = Group::create(it, parent, members, tag).inspect_err(decline)?;
            Ok(side.connect(leader, remote.map(|remote| (parent, remote, tag)))?.into())
        })
    }

    pub(crate) fn start_split(&mut self, colour: Option<u32>, key: i32) -> Result<AnySplitting> {
        with_group!(self, it => Ok(it.start_split(colour, key)?.into()))
    }

    pub(crate) fn abstain_from_split(&mut self, code: u8) -> Result<AnySplitting> {
        with_group!(self, it => Ok(it.abstain_from_split(code)?.into()))
    }

    pub(crate) fn split_by_host(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        with_group!(self, it => Ok(it.split_some_by_host(colour, key)?.map(Self::from)))
    }

    pub(crate) fn connect(
        &mut self,
        leader: Rank,
        remote: Option<(&Bootstrap, Rank, Tag)>,
    ) -> Result<Self> {
        with_group!(self, it => Ok(it.connect(leader, remote)?.into()))
    }

    pub(crate) fn merge(&mut self, is_high: bool) -> Result<Self> {
        with_group!(self, it => Ok(it.merge(is_high)?.into()))
    }
}

impl AnySplitting {
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Exclusive(splitting) => splitting.is_over(),
            Self::Shared(splitting) => splitting.is_over(),
        }
    }

    pub(crate) fn wait(self) -> Result<Option<AnyGroup>> {
        Ok(match self {
            Self::Exclusive(splitting) => splitting.wait()?.map(AnyGroup::from),
            Self::Shared(splitting) => splitting.wait()?.map(AnyGroup::from),
        })
    }
}
