//! Handing a call of a collective to `coll`, with the standard's error handling.

use coll::op::Operator;
use coll::{Collective, Input, Output};
use pml::Rank;

use crate::abi::*;
use crate::any_group::{AnySplitting, with_group};
use crate::comm::CommRef;
use crate::error::{Error, Result, error};
use crate::info::Info;
use crate::nonblocking::{self, Detached};
use crate::pointer::Ptr;
use crate::request::RequestSlot;
use crate::runtime;

/// Keeps the general form of a call from slowing its fast path down.
#[inline(never)]
pub(crate) fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Which of a collective's three functions was called, with the arguments that only it has.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Blocking,
    NonBlocking(Ptr<MPI_Request>),
    Persistent(MPI_Info, Ptr<MPI_Request>),
}

/// A rank's part in a collective that has a root.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The root of an intracommunicator, which is a member too.
    Both,
    /// `MPI_ROOT`
    Root,
    Member,
    /// `MPI_PROC_NULL`
    Neither,
}

/// One call of a collective on this rank.
pub(crate) struct Call {
    pub(crate) comm: CommRef,
    form: Form,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(comm: MPI_Comm, form: Form) -> Result<Self> {
        if let Form::NonBlocking(request) | Form::Persistent(_, request) = form {
            request.set_unless_null(MPI_REQUEST_NULL);
        }
        Ok(Self { comm: runtime::comm(comm)?, form })
    }

    #[inline(always)]
    pub(crate) fn is_blocking(&self) -> bool {
        matches!(self.form, Form::Blocking)
    }

    /// The number of ranks that a buffer has blocks for.
    #[inline(always)]
    pub(crate) fn blocks(&self) -> usize {
        self.comm.peer_count()
    }

    /// The root as `coll` numbers it. Without a valid one this rank cannot know its peers, so it
    /// takes no part at all.
    #[inline(always)]
    pub(crate) fn root(&self, root: c_int) -> Result<(Rank, Role)> {
        if (root as u32 as usize) < self.blocks() && self.comm.remote().is_none() {
            let role = if root as usize == self.comm.rank() { Role::Both } else { Role::Member };
            return Ok((Rank(root as u32), role));
        }
        self.remote_root(root)
    }

    #[inline(never)]
    fn remote_root(&self, root: c_int) -> Result<(Rank, Role)> {
        let (me, size, peers) = (self.comm.rank() as u32, self.comm.size() as u32, self.blocks());
        match (root, self.comm.remote()) {
            (MPI_ROOT, Some(_)) => Ok((Rank(me), Role::Root)),
            // Any other rank of this side will do.
            (MPI_PROC_NULL, Some(_)) if size > 1 => Ok((Rank((me + 1) % size), Role::Neither)),
            _ if (root as u32 as usize) < peers => Ok((Rank(size + root as u32), Role::Member)),
            _ => {
                self.comm.note_skipped_collective();
                Err(error!(MPI_ERR_ROOT, "there is no rank {root} in a communicator of {peers}"))
            }
        }
    }

    /// Runs a blocking collective whose arguments are good.
    #[inline(always)]
    pub(crate) fn run_now<I: Input<u8>, O: Output<u8>, R: Operator<u8>>(
        &self,
        collective: &mut Collective<u8, I, O, R>,
    ) -> Result<()> {
        Ok(self.comm.in_group(
            #[inline(always)]
            |group| {
                with_group!(group, it => {
                    it.find_hosts()?;
                    it.run(collective)
                })
            },
        )??)
    }

    /// Runs, starts or prepares the collective that `make` makes of the `arguments`. If those are
    /// bad, it is made of `stand_ins` and fails, so that the other ranks hear of it.
    #[inline(always)]
    pub(crate) fn run<A, I: Input<u8>, O: Output<u8>, R: Operator<u8>>(
        &self,
        arguments: Result<A>,
        stand_ins: impl FnOnce() -> A,
        make: impl FnOnce(A) -> Collective<u8, I, O, R>,
    ) -> Result<()>
    where
        Collective<u8, I, O, R>: Detached,
    {
        let (mut collective, error) = match arguments {
            Ok(arguments) => (make(arguments), None),
            Err(error) if self.comm.handler().is_fatal() => return Err(error),
            Err(error) => (make(stand_ins()).abstain(error.abstention()), Some(error)),
        };
        match self.form {
            Form::Blocking => {
                let outcome = self.run_now(&mut collective);
                error.map_or(outcome, Err)
            }
            Form::NonBlocking(request) => self.start(collective, error, request),
            Form::Persistent(info, request) => self.prepare(collective, error, (info, request)),
        }
    }

    /// One that is to fail goes on with no request, and so never uses the program's buffers.
    #[inline(never)]
    fn start<I, O, R>(
        &self,
        mut collective: Collective<u8, I, O, R>,
        error: Option<Error>,
        request: Ptr<MPI_Request>,
    ) -> Result<()>
    where
        Collective<u8, I, O, R>: Detached,
    {
        let slot = error.map_or_else(|| RequestSlot::new(request), Err);
        if let Err(error) = &slot {
            collective = collective.abstain(error.abstention());
        }
        let started = self
            .comm
            .in_group(|group| with_group!(group, it => nonblocking::start(it, collective.into())));
        slot?.put_activity(self.comm.clone(), started??);
        Ok(())
    }

    #[inline(never)]
    fn prepare<I, O, R>(
        &self,
        collective: Collective<u8, I, O, R>,
        error: Option<Error>,
        (info, request): (MPI_Info, Ptr<MPI_Request>),
    ) -> Result<()>
    where
        Collective<u8, I, O, R>: Detached,
    {
        let slot = error.map_or_else(|| Info::hints(info).and(RequestSlot::new(request)), Err);
        let slot = slot
            .inspect_err(|error| _ = self.comm.abstain_from_split(error).map(AnySplitting::wait))?;
        let made = self.comm.in_group(
            |group| with_group!(group, it => nonblocking::make_persistent(it, collective.into())),
        );
        slot.put_activity(self.comm.clone(), made??);
        Ok(())
    }
}
