//! Communicators.
//!
//! Each member picks the context in which it receives, and the others send in that. So making a
//! communicator takes one exchange and no agreement, whatever other threads are making meanwhile.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use pml::{Context, Dest, Pattern, Rank, Status, Tag};

use crate::abi::*;
use crate::attribute::Attributes;
use crate::error::{Error, Result, ensure, error};
use crate::fault::Failures;
use crate::group::Group;
use crate::object::{Object, pooled};
use crate::pointer::Ptr;
use crate::threads::{is_threaded, lock};
use crate::transfer::Outcome;

/// A member's two contexts: this even number for point-to-point, and the next for collectives.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Contexts(pub(crate) u32);

impl Contexts {
    const WORLD: Self = Self(0);
    const SELF: Self = Self(2);
    /// For the barrier in `MPI_Finalize`. These are the last that are never given out.
    const FINALIZE: Self = Self(4);

    #[inline(always)]
    fn get(self, offset: u32) -> Context {
        Context::new((self.0 + offset) & Context::MAX_ID).unwrap_or_default()
    }
}

/// Contexts of this process, reserved until this is dropped.
pub(crate) struct Reservation(pub(crate) Contexts);

/// The last contexts given out, and those in use. They are given out in a cycle, which delays
/// reuse in case a freed communicator has left a message behind.
static RESERVED: Mutex<(u32, BTreeSet<u32>)> = Mutex::new((Contexts::FINALIZE.0, BTreeSet::new()));

impl Reservation {
    pub(crate) fn new() -> Self {
        let (last, in_use) = &mut *lock(&RESERVED);
        loop {
            *last = (*last + 2) & Context::MAX_ID;
            if *last > Contexts::FINALIZE.0 && in_use.insert(*last) {
                return Self(Contexts(*last));
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&RESERVED).1.remove(&self.0.0);
    }
}

pub(crate) struct Comm {
    /// How to reach each rank.
    routes: Box<[(Rank, Contexts)]>,
    own: Reservation,
    rank: usize,
    pub(crate) group: Group,
    pub(crate) attributes: Attributes,
    pub(crate) failures: Failures,
    handler: AtomicUsize,
    /// Counts the handle and every `CommRef`. It is zero for a communicator that is never freed.
    users: AtomicUsize,
}

pooled!(Comm);

impl Comm {
    /// `MPI_COMM_WORLD` and `MPI_COMM_SELF`.
    pub(crate) fn predefined(me: Rank, size: u32) -> Result<(CommRef, CommRef)> {
        let make = |routes, rank, own| Self::permanent(routes, rank, own, MPI_ERRORS_ARE_FATAL);
        let everyone = (0..size).map(|rank| (Rank(rank), Contexts::WORLD)).collect();
        let world = make(everyone, me.0 as usize, Contexts::WORLD)?;
        Ok((world, make([(me, Contexts::SELF)].into(), 0, Contexts::SELF)?))
    }

    /// The same members in contexts that only `MPI_Finalize` uses, so that no earlier failure or
    /// leftover message affects its barrier.
    pub(crate) fn for_finalize(&self) -> Result<CommRef> {
        let routes = self.routes.iter().map(|&(rank, _)| (rank, Contexts::FINALIZE)).collect();
        Self::permanent(routes, self.rank, Contexts::FINALIZE, MPI_ERRORS_RETURN)
    }

    /// A communicator that is never freed, and so does not count its users.
    fn permanent(
        routes: Box<[(Rank, Contexts)]>,
        rank: usize,
        own: Contexts,
        handler: MPI_Errhandler,
    ) -> Result<CommRef> {
        let comm = Self::new(routes, rank, Reservation(own), handler);
        Object::new(Self { users: 0.into(), ..comm }).map(CommRef)
    }

    pub(crate) fn new(
        routes: Box<[(Rank, Contexts)]>,
        rank: usize,
        own: Reservation,
        handler: MPI_Errhandler,
    ) -> Self {
        let group = Group::new(routes.iter().map(|route| route.0));
        let (handler, users) = (handler.0.into(), 1.into());
        let (attributes, failures) = (Attributes::default(), Failures::new());
        Self { routes, own, rank, group, attributes, failures, handler, users }
    }

    /// Every communicator that has not been freed. No other thread may free one meanwhile.
    pub(crate) fn all() -> Vec<CommRef> {
        Object::all().into_iter().map(CommRef::share).collect()
    }

    pub(crate) fn into_handle(self) -> Result<MPI_Comm> {
        Ok(MPI_Comm(Object::new(self)?.handle()))
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn size(&self) -> usize {
        self.routes.len()
    }

    pub(crate) fn handler(&self) -> MPI_Errhandler {
        MPI_Errhandler(self.handler.load(Relaxed))
    }

    pub(crate) fn set_handler(&self, handler: MPI_Errhandler) {
        self.handler.store(handler.0, Relaxed);
    }

    /// Where a send goes, if `rank` is a member and `tag` is valid.
    #[inline(always)]
    pub(crate) fn member_dest(&self, rank: c_int, tag: c_int) -> Option<Dest> {
        let &(rank, theirs) = self.routes.get(rank as u32 as usize)?;
        Some(Dest::new(rank, Tag(tag.try_into().ok()?)).context(theirs.get(0)))
    }

    /// What a receive accepts, if `source` is a member or any, and `tag` is valid.
    #[inline(always)]
    pub(crate) fn member_pattern(&self, source: c_int, tag: c_int) -> Option<Pattern> {
        let pattern = match (self.routes.get(source as u32 as usize), u32::try_from(tag)) {
            (Some(&(rank, _)), Ok(tag)) => Pattern::from((rank, Tag(tag))),
            (None, _) if source != MPI_ANY_SOURCE => return None,
            (_, Err(_)) if tag != MPI_ANY_TAG => return None,
            (route, tag) => Pattern::new(route.map(|route| route.0), tag.ok().map(Tag)),
        };
        Some(pattern.context(self.own.0.get(0)))
    }

    /// Where a send goes; `None` for `MPI_PROC_NULL`.
    pub(crate) fn dest(&self, rank: c_int, tag: c_int) -> Result<Option<Dest>> {
        ensure!(tag >= 0, MPI_ERR_TAG, "{tag} is not a tag to send with");
        self.unless_null(rank, self.member_dest(rank, tag))
    }

    /// What a receive accepts; `None` for `MPI_PROC_NULL`.
    pub(crate) fn pattern(&self, source: c_int, tag: c_int) -> Result<Option<Pattern>> {
        ensure!(tag >= 0 || tag == MPI_ANY_TAG, MPI_ERR_TAG, "{tag} is not a tag");
        self.unless_null(source, self.member_pattern(source, tag))
    }

    fn unless_null<T>(&self, rank: c_int, found: Option<T>) -> Result<Option<T>> {
        let (valid, size) = (found.is_some() || rank == MPI_PROC_NULL, self.size());
        ensure!(valid, MPI_ERR_RANK, "there is no rank {rank} in a communicator of {size}");
        Ok(found)
    }

    /// A member's rank in the job.
    pub(crate) fn process(&self, rank: usize) -> Rank {
        self.routes[rank].0
    }

    /// Members start collectives in the same order, and messages keep theirs, so the tag is not
    /// needed for matching.
    pub(crate) fn collective_dest(&self, rank: usize, tag: Tag) -> Dest {
        let (rank, theirs) = self.routes[rank];
        Dest::new(rank, tag).context(theirs.get(1))
    }

    pub(crate) fn collective_source(&self, rank: usize, tag: Option<Tag>) -> Pattern {
        Pattern::new(Some(self.process(rank)), tag).context(self.own.0.get(1))
    }

    #[inline(always)]
    pub(crate) fn status(&self, status: Status, len: usize) -> MPI_Status {
        MPI_Status::new(self.group.rank_of(status.rank), status.tag.0 as c_int, len)
    }

    /// Tells the program how a transfer or a probe on this communicator went.
    #[inline(always)]
    pub(crate) fn report(&self, outcome: Outcome, status: Ptr<MPI_Status>) -> Result<()> {
        match outcome {
            Ok(Some(done)) => status.fill(|| self.status(done, done.len)),
            Ok(None) => status.fill(|| MPI_Status::PROC_NULL),
            Err(error) => return self.report_error(error, status),
        }
        Ok(())
    }

    #[cold]
    fn report_error(&self, error: pml::Error, out: Ptr<MPI_Status>) -> Result<()> {
        match error {
            pml::Error::Cancelled => {
                out.fill(|| MPI_Status::CANCELLED);
                return Ok(());
            }
            pml::Error::Truncated { status, capacity, .. } => {
                out.fill(|| self.status(status, capacity))
            }
            _ => out.fill(|| MPI_Status::EMPTY),
        }
        Err(Error::from(error).with_handler(self.handler()))
    }
}

/// Keeps a communicator alive, as operations must if the program frees it under them. It is an
/// `Arc` that does no atomic arithmetic without threads, and none at all for a predefined one.
pub(crate) struct CommRef(Object<Comm>);

impl CommRef {
    #[inline(always)]
    pub(crate) fn find(handle: MPI_Comm) -> Result<Self> {
        let invalid = || error!(MPI_ERR_COMM, "{:#x} is not a communicator", handle.0);
        Object::find(handle.0).map(Self::share).ok_or_else(invalid)
    }

    #[inline(always)]
    pub(crate) fn share(comm: Object<Comm>) -> Self {
        match comm.users.load(Relaxed) {
            0 => {}
            _ if is_threaded() => _ = comm.users.fetch_add(1, Relaxed),
            users => comm.users.store(users + 1, Relaxed),
        }
        Self(comm)
    }

    #[inline(always)]
    pub(crate) fn object(&self) -> Object<Comm> {
        self.0
    }

    /// Frees the program's handle, and gives the use that it counted for.
    pub(crate) fn free_handle(&self) -> Self {
        self.0.invalidate();
        Self(self.0)
    }

    #[cold]
    #[inline(never)]
    fn release(comm: Object<Comm>) {
        if comm.users.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: that was the last use, counting the handle's.
            drop(unsafe { comm.remove() });
        }
    }
}

impl Clone for CommRef {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self::share(self.0)
    }
}

impl Drop for CommRef {
    #[inline(always)]
    fn drop(&mut self) {
        match self.users.load(Relaxed) {
            0 => {}
            users @ 2.. if !is_threaded() => self.users.store(users - 1, Relaxed),
            _ => Self::release(self.0),
        }
    }
}

impl Deref for CommRef {
    type Target = Comm;

    #[inline(always)]
    fn deref(&self) -> &Comm {
        &self.0
    }
}
