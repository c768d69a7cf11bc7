//! What an `MPI_Request` stands for.
//!
//! A standard send or a receive of a plain array is a [`Token`], and a send that is over is a
//! constant. Neither takes a lock or a count of this library's. Any other request is an object.

use std::cell::{Cell, UnsafeCell};
use std::sync::{Mutex, MutexGuard};

use pml::{Deadline, Dest, Pattern};

use crate::abi::*;
use crate::background::Background;
use crate::comm::CommRef;
use crate::datatype::Data;
use crate::error::{Error, Result, error};
use crate::mode::Mode;
use crate::object::{FIRST_OBJECT, Object, Vacant, pooled};
use crate::pointer::Ptr;
use crate::threads::{is_threaded, lock};
use crate::token::Token;
use crate::transfer::Transfer;
use crate::worker::AnyWorker;

/// The handle of every send that was over as soon as it started, which needs no object.
pub(crate) const SENT: MPI_Request = MPI_Request(FIRST_OBJECT / 2);

pub(crate) struct Request {
    /// `None` while a persistent request is inactive.
    transfer: UnsafeCell<Option<Transfer>>,
    comm: CommRef,
    persistent: Option<Box<Persistent>>,
}

pooled!(Request);

/// What a persistent request starts. A peer of `None` is `MPI_PROC_NULL`.
pub(crate) enum Persistent {
    Send(Mode, Option<Dest>, Data),
    Receive(Option<Pattern>, Data),
}

/// Memory for a new request, and where its handle goes. Taking both first means that nothing can
/// fail once the transfer has started.
pub(crate) struct RequestSlot<'call>(Vacant<Request>, &'call Cell<MPI_Request>);

impl RequestSlot<'_> {
    #[inline(always)]
    pub(crate) fn new(handle: Ptr<MPI_Request>) -> Result<Self> {
        let handle = handle.cell()?;
        Ok(Self(Vacant::new()?, handle))
    }

    #[inline(always)]
    pub(crate) fn put(self, comm: CommRef, transfer: Transfer) {
        self.fill(Request { transfer: Some(transfer).into(), comm, persistent: None });
    }

    pub(crate) fn put_persistent(self, comm: CommRef, persistent: Persistent) {
        self.fill(Request { transfer: None.into(), comm, persistent: Some(Box::new(persistent)) });
    }

    #[inline(always)]
    fn fill(self, request: Request) {
        self.1.set(MPI_Request(self.0.fill(request).handle()));
    }
}

/// What a handle stands for.
#[derive(Clone, Copy)]
pub(crate) enum Found {
    Null,
    Sent,
    Token(Token),
    Object(Object<Request>),
}

impl Found {
    #[inline(always)]
    pub(crate) fn new(handle: MPI_Request) -> Result<Self> {
        Ok(match (handle, Token::of(handle)) {
            (_, Some(token)) => Self::Token(token),
            (MPI_REQUEST_NULL, _) => Self::Null,
            (SENT, _) => Self::Sent,
            _ => Self::Object(Object::find(handle.0).ok_or_else(|| Error::no_request(handle))?),
        })
    }

    /// Whether completing it would return at once, unless it is inactive. Makes no progress.
    #[inline]
    pub(crate) fn is_over(self, worker: &AnyWorker) -> Option<bool> {
        match self {
            Self::Null => None,
            Self::Sent => Some(true),
            Self::Token(token) => Some(token.is_over(worker)),
            Self::Object(request) => request.transfer().map(Transfer::is_over),
        }
    }

    /// Makes some progress, and says whether completing it would return at once.
    pub(crate) fn test(self, worker: &AnyWorker) -> bool {
        match self {
            Self::Null | Self::Sent => true,
            Self::Token(token) => token.test(worker),
            Self::Object(it) => it.transfer().is_none_or(|it| it.wait_until(Deadline::Now)),
        }
    }

    /// Fills in `status` if the request is over, without ending it, and says whether it is.
    pub(crate) fn peek(self, worker: &AnyWorker, status: Ptr<MPI_Status>) -> Result<bool> {
        match self {
            Self::Null | Self::Sent => {
                status.set_unless_null(MPI_Status::EMPTY);
                Ok(true)
            }
            Self::Token(token) => token.peek(worker, status),
            Self::Object(request) => request.peek(status),
        }
    }

    pub(crate) fn cancel(self, worker: &AnyWorker) -> Result<()> {
        match self {
            Self::Null => Err(error!(MPI_ERR_REQUEST, "the request is null")),
            Self::Sent => Ok(()),
            Self::Token(token) => token.cancel(worker),
            Self::Object(request) => request.cancel(),
        }
    }
}

impl Request {
    fn transfer(&self) -> Option<&Transfer> {
        // SAFETY: it changes only when the request is started, completed or freed, which the
        // standard forbids during any other use but cancelling, which takes `lock_transfers`.
        unsafe { &*self.transfer.get() }.as_ref()
    }

    fn replace_transfer(&self, transfer: Option<Transfer>) -> Option<Transfer> {
        let _guard = lock_transfers();
        // SAFETY: as in `transfer`, whose callers here have finished with the reference.
        unsafe { self.transfer.get().replace(transfer) }
    }

    /// Cancels its transfer, which another thread may be waiting for and about to end.
    fn cancel(&self) -> Result<()> {
        let _guard = lock_transfers();
        if self.transfer().is_none_or(Transfer::try_cancel) {
            return Ok(());
        }
        let refusal = error!(
            MPI_ERR_REQUEST,
            "a send-receive cannot be cancelled; use MPI_Isend and MPI_Irecv, which can"
        );
        Err(refusal.with_handler(self.comm.handler()))
    }

    /// Starts a persistent request.
    pub(crate) fn start(&self, worker: &'static AnyWorker) -> Result<()> {
        let transfer = match (self.persistent.as_deref(), self.transfer()) {
            (Some(Persistent::Send(mode, dest, data)), None) => mode.start(worker, *dest, data),
            (Some(Persistent::Receive(from, data)), None) => Ok(worker.irecv(*from, data)),
            _ => Err(error!(MPI_ERR_REQUEST, "the request is active, or not persistent")),
        };
        self.replace_transfer(Some(
            transfer.map_err(|error| error.with_handler(self.comm.handler()))?,
        ));
        Ok(())
    }

    fn peek(&self, status: Ptr<MPI_Status>) -> Result<bool> {
        let Some(transfer) = self.transfer() else {
            status.set_unless_null(MPI_Status::EMPTY);
            return Ok(true);
        };
        transfer.outcome().map_or(Ok(false), |it| self.comm.report(it, status).map(|()| true))
    }
}

/// While this is held, no other thread starts or completes a request's transfer.
fn lock_transfers() -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    is_threaded().then(|| lock(&LOCK))
}

/// Waits for a request, fills in `status`, and frees the request unless it is persistent.
#[inline(always)]
pub(crate) fn complete(
    worker: &AnyWorker,
    handle: &Cell<MPI_Request>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    if let Some(token) = Token::of(handle.get()) {
        // The handle stays in place while it waits, where another thread may cancel it.
        let outcome =
            if token.try_finish(worker, status) { Ok(()) } else { token.wait(worker, status) };
        handle.set(MPI_REQUEST_NULL);
        return outcome;
    }
    if handle.get() != SENT {
        return complete_object(handle, status);
    }
    handle.set(MPI_REQUEST_NULL);
    status.fill(|| MPI_Status::EMPTY);
    Ok(())
}

#[inline(never)]
fn complete_object(handle: &Cell<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    let Found::Object(request) = Found::new(handle.get())? else {
        status.set_unless_null(MPI_Status::EMPTY);
        return Ok(());
    };
    // It stays in place while it waits, where another thread may cancel it.
    request.transfer().map(|transfer| transfer.wait_until(Deadline::Never));
    let Some(transfer) = request.replace_transfer(None) else {
        status.set_unless_null(MPI_Status::EMPTY);
        return Ok(());
    };
    let reported = request.comm.report(transfer.wait(), status);
    if request.persistent.is_none() {
        handle.set(MPI_REQUEST_NULL);
        // SAFETY: the handle is gone.
        drop(unsafe { request.remove() });
    }
    reported
}

/// The transfers of requests that were freed.
static FREED: Mutex<Option<Background>> = Mutex::new(None);

/// Frees a request. Its transfer goes on.
pub(crate) fn free(worker: &'static AnyWorker, handle: &Cell<MPI_Request>) -> Result<()> {
    let transfer = match Found::new(handle.get())? {
        Found::Null => return Err(error!(MPI_ERR_REQUEST, "the request is null")),
        Found::Sent => None,
        Found::Token(token) => Some(token.into_transfer(worker)?),
        // SAFETY: the handle is given up below.
        Found::Object(object) => unsafe { object.remove() }.transfer.into_inner(),
    };
    handle.set(MPI_REQUEST_NULL);
    if let Some(transfer) = transfer {
        lock(&FREED).get_or_insert_default().push(transfer);
    }
    Ok(())
}

/// Ends the transfers of freed requests, once every message that could match one has arrived.
pub(crate) fn finish_freed() -> Result<()> {
    let freed = lock(&FREED).take();
    freed.map_or(Ok(()), Background::finish_matched)
}
