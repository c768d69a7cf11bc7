//! The fast path: a send or receive of a plain array, which is nothing but a `pml` token.
//!
//! The token's cookie names the communicator and the direction. Tokens are not counted among a
//! communicator's users. Instead one that the program has freed is kept until no cookie names it.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::sync::Mutex;

use pml::{Deadline, Dest, Pattern, Raw, Status};

use crate::abi::*;
use crate::background;
use crate::comm::{Comm, CommRef};
use crate::error::{Error, Result};
use crate::object::Object;
use crate::pointer::Ptr;
use crate::threads::lock;
use crate::transfer::{Direction, Transfer};
use crate::worker::{AnyWorker, with_worker};

/// A communicator's handle, with the lowest bit set for a send.
#[derive(Clone, Copy)]
struct Cookie(NonZeroUsize);

impl Cookie {
    #[inline(always)]
    fn new(comm: Object<Comm>, direction: Direction) -> Self {
        let bits = comm.handle() | usize::from(direction == Direction::Send);
        Self(NonZeroUsize::new(bits).expect("a handle is an address"))
    }

    fn direction(self) -> Direction {
        if self.0.get() % 2 == 1 { Direction::Send } else { Direction::Receive }
    }

    fn handle(self) -> usize {
        self.0.get() & !1
    }

    /// # Safety
    ///
    /// The cookie's token does not end while the result is in use.
    #[inline(always)]
    unsafe fn comm(self) -> Object<Comm> {
        // SAFETY: `retire` keeps a communicator for as long as a token names it.
        unsafe { Object::at(self.handle()) }
    }
}

/// A token that this library made, if the program passes only handles that it was given. The
/// standard lets one thread at a time complete or free it, and others only cancel it meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct Token(pml::Token);

impl Token {
    /// `None` if the send is over already.
    #[inline(always)]
    pub(crate) fn send(
        worker: &AnyWorker,
        comm: Object<Comm>,
        dest: Dest,
        data: Raw,
    ) -> Result<Option<Self>> {
        let Cookie(cookie) = Cookie::new(comm, Direction::Send);
        with_worker!(&worker.kind, it => Ok(it.start_send(dest, data, cookie)?.map(Self)))
    }

    #[inline(always)]
    pub(crate) fn receive(
        worker: &AnyWorker,
        comm: Object<Comm>,
        from: Pattern,
        buffer: Raw,
    ) -> Result<Self> {
        let Cookie(cookie) = Cookie::new(comm, Direction::Receive);
        with_worker!(&worker.kind, it => Ok(Self(it.start_recv(from, buffer, cookie)?)))
    }

    #[inline(always)]
    pub(crate) fn of(handle: MPI_Request) -> Option<Self> {
        pml::Token::from_bits(handle.0 as u64).map(Self)
    }

    #[inline(always)]
    pub(crate) fn handle(self) -> MPI_Request {
        MPI_Request(self.0.to_bits() as usize)
    }

    fn has_ended(self) -> Error {
        Error::no_request(self.handle())
    }

    /// Whether it has yet to end.
    pub(crate) fn exists(self, worker: &AnyWorker) -> bool {
        with_worker!(&worker.kind, it => {
            // SAFETY: the token is the worker's, and the request is not used.
            unsafe { it.resume(self.0) }.map(ManuallyDrop::new).is_some()
        })
    }

    /// Ends the operation if it has succeeded already, and says whether it did.
    #[inline(always)]
    pub(crate) fn try_finish(self, worker: &AnyWorker, status: Ptr<MPI_Status>) -> bool {
        // SAFETY: the token is the worker's, and its cookie counts until `report` has returned.
        with_worker!(&worker.kind, it => unsafe { it.try_finish(self.0, report(status)) }.is_some())
    }

    /// Waits for the operation, ends it, and tells the program how it went.
    #[inline(never)]
    pub(crate) fn wait(self, worker: &AnyWorker, status: Ptr<MPI_Status>) -> Result<()> {
        // SAFETY: as in `try_finish`.
        let done = with_worker!(&worker.kind, it => unsafe { it.finish(self.0, report(status)) });
        done.map_or_else(|| self.finish_failed(worker, status), Ok)
    }

    #[cold]
    fn finish_failed(self, worker: &AnyWorker, status: Ptr<MPI_Status>) -> Result<()> {
        // SAFETY: the token is the worker's, and ends only after its communicator has been counted.
        with_worker!(&worker.kind, it => unsafe {
            let (request, cookie) = it.resume(self.0).ok_or_else(|| self.has_ended())?;
            let comm = CommRef::share(Cookie(cookie).comm());
            comm.report(request.wait().map(|(done, _)| Some(done)).map_err(Into::into), status)
        })
    }

    /// Makes no progress. A token that has ended is over, and completing it reports the mistake.
    #[inline]
    pub(crate) fn is_over(self, worker: &AnyWorker) -> bool {
        with_worker!(&worker.kind, it => it.is_done(self.0))
    }

    /// The same, after some progress.
    pub(crate) fn test(self, worker: &AnyWorker) -> bool {
        with_worker!(&worker.kind, it => it.wait_for(self.0, Deadline::Now)).is_ok()
    }

    /// Fills in the `status` of an operation that is over, without ending it.
    pub(crate) fn peek(self, worker: &AnyWorker, status: Ptr<MPI_Status>) -> Result<()> {
        // SAFETY: the token is the worker's, and does not end here.
        with_worker!(&worker.kind, it => unsafe {
            let (request, cookie) = it.resume(self.0).ok_or_else(|| self.has_ended())?;
            let outcome = ManuallyDrop::new(request).outcome().expect("it is over");
            Cookie(cookie).comm().report(outcome.map(Some), status)
        })
    }

    /// Takes the operation back unless it has matched. Another thread may be waiting for it.
    pub(crate) fn cancel(self, worker: &AnyWorker) -> Result<()> {
        with_worker!(&worker.kind, it => {
            // SAFETY: the token is the worker's, and the request is only cancelled or retracted.
            let (request, cookie) = unsafe { it.resume(self.0) }.ok_or_else(|| self.has_ended())?;
            let request = ManuallyDrop::new(request);
            match Cookie(cookie).direction() {
                Direction::Send => request.retract(),
                Direction::Receive => _ = request.cancel(),
            }
            Ok(())
        })
    }

    /// Ends the token, and lets the operation go on.
    pub(crate) fn detach(self, worker: &'static AnyWorker) -> Result<()> {
        // SAFETY: the token is the worker's, and ends only after its communicator has been read. It
        // is not used again.
        with_worker!(&worker.kind, it => unsafe {
            let has_ended = || self.has_ended();
            let cookie = Cookie(ManuallyDrop::new(it.resume(self.0).ok_or_else(has_ended)?).1);
            let context = cookie.comm().context();
            let (request, _) = it.take_over(self.0).ok_or_else(has_ended)?;
            background::push(Transfer::boxed(cookie.direction(), request), context);
            Ok(())
        })
    }
}

/// What fills in `status` for an operation that has succeeded.
///
/// # Safety
///
/// It is called with a cookie whose token counts until it returns.
#[inline(always)]
unsafe fn report(status: Ptr<MPI_Status>) -> impl FnOnce(Status, NonZeroUsize) {
    // SAFETY: as the caller promises.
    #[inline(always)]
    move |done, cookie| status.fill(|| unsafe { Cookie(cookie).comm() }.status(done, done.len))
}

/// Communicators that the program has freed, and that tokens may still name.
struct Retired {
    comms: Vec<CommRef>,
    /// How many there may be before the next search for those that can go.
    limit: usize,
}

// SAFETY: with threads, a `CommRef` counts atomically.
unsafe impl Send for Retired {}

/// How many communicators are freed for each search of the worker's operations, at least.
const BATCH: usize = 32;

static RETIRED: Mutex<Retired> = Mutex::new(Retired { comms: Vec::new(), limit: BATCH });

/// Frees a communicator's handle. The communicator goes later, when no token names it.
pub(crate) fn retire(worker: &AnyWorker, comm: &CommRef) {
    let mut retired = lock(&RETIRED);
    if retired.comms.len() >= retired.limit
        && let Ok(cookies) = with_worker!(&worker.kind, it => it.cookies::<Vec<_>>())
    {
        let named = BTreeSet::from_iter(cookies.into_iter().map(|it| Cookie(it).handle()));
        retired.comms.retain(|comm| named.contains(&comm.object().handle()));
        retired.limit = 2 * retired.comms.len() + BATCH;
    }
    retired.comms.push(comm.free_handle());
}

/// Lets go of every retired communicator, once the program can complete no more tokens.
pub(crate) fn release_retired() {
    lock(&RETIRED).comms = Vec::new();
}
