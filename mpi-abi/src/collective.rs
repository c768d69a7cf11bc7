//! Handing a call of a collective to `coll`, with the standard's error handling.

use coll::op::Operator;
use coll::{Collective, Input, Output};
use pml::Rank;

use crate::abi::*;
use crate::any_group::with_group;
use crate::comm::CommRef;
use crate::datatype::Data;
use crate::error::{Error, Result, error};
use crate::runtime;

/// The buffer of a rank that has no use for one.
#[inline(always)]
pub(crate) fn no_data() -> coll::Raw {
    Data::EMPTY.into_collective()
}

/// Keeps the general form of a call from slowing its fast path down.
#[inline(never)]
pub(crate) fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// One call of a collective on this rank.
pub(crate) struct Call {
    pub(crate) comm: CommRef,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(comm: MPI_Comm) -> Result<Self> {
        Ok(Self { comm: runtime::get()?.comm(comm)? })
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        self.comm.size()
    }

    #[inline(always)]
    pub(crate) fn is(&self, rank: Rank) -> bool {
        rank.0 as usize == self.comm.rank()
    }

    /// Without a valid root this rank cannot know its peers, so it takes no part at all.
    #[inline(always)]
    pub(crate) fn root(&self, root: c_int) -> Result<Rank> {
        if (root as u32 as usize) < self.size() {
            Ok(Rank(root as u32))
        } else {
            Err(self.no_root(root))
        }
    }

    #[cold]
    fn no_root(&self, root: c_int) -> Error {
        self.comm.note_skipped_collective();
        let size = self.size();
        error!(MPI_ERR_ROOT, "there is no rank {root} in a communicator of {size}")
    }

    /// Runs a collective whose arguments are good.
    #[inline(always)]
    pub(crate) fn run_valid<I: Input<u8>, O: Output<u8>, R: Operator<u8>>(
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

    /// Runs the collective that `make` makes of the `arguments`. If those are bad, it is made of
    /// `stand_ins` and fails, so that the other ranks hear of it.
    #[inline(always)]
    pub(crate) fn run<A, I: Input<u8>, O: Output<u8>, R: Operator<u8>>(
        &self,
        arguments: Result<A>,
        stand_ins: impl FnOnce() -> A,
        make: impl FnOnce(A) -> Collective<u8, I, O, R>,
    ) -> Result<()> {
        let (mut collective, error) = match arguments {
            Ok(arguments) => (make(arguments), None),
            Err(error) => {
                let error = self.unless_fatal(error)?;
                (make(stand_ins()).abstain(error.abstention()), Some(error))
            }
        };
        let outcome = self.run_valid(&mut collective);
        error.map_or(outcome, Err)
    }

    /// Makes the other ranks' split fail too, and gives `error` back.
    pub(crate) fn abstain_from_split(&self, error: Error) -> Error {
        let tell = |error: Error| {
            let code = error.abstention();
            let _ =
                self.comm.in_group(|group| with_group!(group, it => it.abstain_from_split(code)));
            error
        };
        self.unless_fatal(error).map_or_else(|fatal| fatal, tell)
    }

    /// If the job is about to end, the other ranks are not told, since their errors would hide
    /// this.
    #[cold]
    fn unless_fatal(&self, error: Error) -> Result<Error> {
        if self.comm.handler() == MPI_ERRORS_RETURN { Ok(error) } else { Err(error) }
    }
}
