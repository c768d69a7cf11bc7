//! Generalized requests, whose work is the program's own.

use std::mem::transmute;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::abi::*;
use crate::error::{Error, Result, ensure};
use crate::pointer::Ptr;

type QueryFn = unsafe extern "C" fn(Address, &mut MPI_Status) -> c_int;
type FreeFn = unsafe extern "C" fn(Address) -> c_int;
type CancelFn = unsafe extern "C" fn(Address, c_int) -> c_int;

const COMPLETE: u8 = 1;
const FREED: u8 = 2;

/// The program's callbacks, any of which may be null, and their state.
pub(crate) struct Generalized {
    query: Address,
    free: Address,
    cancel: Address,
    state: Address,
    pub(crate) flags: Flags,
}

/// `COMPLETE` and `FREED`, which different threads may set. Whoever sets the second ends the
/// request.
#[derive(Default)]
pub(crate) struct Flags(AtomicU8);

impl Flags {
    pub(crate) fn is_complete(&self) -> bool {
        self.0.load(Acquire) & COMPLETE != 0
    }

    /// Says whether it had been freed. If not, another thread may remove it from here on.
    pub(crate) fn mark_complete(&self) -> Result<bool> {
        let before = self.0.fetch_or(COMPLETE, AcqRel);
        ensure!(before & COMPLETE == 0, MPI_ERR_REQUEST, "the request is complete already");
        Ok(before & FREED != 0)
    }

    /// Says whether it was complete. If not, another thread may remove it from here on.
    pub(crate) fn mark_freed(&self) -> bool {
        self.0.fetch_or(FREED, AcqRel) & COMPLETE != 0
    }
}

fn check(code: Option<c_int>) -> Result<()> {
    Error::of_callback(code.unwrap_or(MPI_SUCCESS), "a request's")
}

impl Generalized {
    pub(crate) fn new(query: Address, free: Address, cancel: Address, state: Address) -> Self {
        Self { query, free, cancel, state, flags: Flags::default() }
    }

    /// The callback gets a status even if the program ignores it.
    pub(crate) fn query(&self, status: Ptr<MPI_Status>) -> Result<()> {
        let mut filled = MPI_Status::EMPTY;
        // SAFETY: the program gave this as an `MPI_Grequest_query_function`.
        let code = unsafe {
            transmute::<*mut u8, Option<QueryFn>>(self.query.as_ptr())
                .map(|it| it(self.state, &mut filled))
        };
        status.fill(|| filled);
        check(code)
    }

    pub(crate) fn cancel(&self) -> Result<()> {
        let (state, is_complete) = (self.state, self.flags.is_complete().into());
        // SAFETY: the program gave this as an `MPI_Grequest_cancel_function`.
        check(unsafe {
            transmute::<*mut u8, Option<CancelFn>>(self.cancel.as_ptr())
                .map(|it| it(state, is_complete))
        })
    }

    pub(crate) fn free(self) -> Result<()> {
        // SAFETY: the program gave this as an `MPI_Grequest_free_function`.
        check(unsafe {
            transmute::<*mut u8, Option<FreeFn>>(self.free.as_ptr()).map(|it| it(self.state))
        })
    }
}
