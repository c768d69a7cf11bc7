//! What an `MPI_Request` stands for.
//!
//! Most are objects. A plain receive on `MPI_COMM_WORLD`, which needs no count of its users, can be
//! a bare `pml` token instead, and a send that is over is a constant.

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use pml::{Deadline, Dest, Pattern, ReceiveToken};

use crate::abi::*;
use crate::background::Background;
use crate::comm::CommRef;
use crate::datatype::Data;
use crate::error::{Error, Result, ensure, error};
use crate::mode::Mode;
use crate::object::{FIRST_OBJECT, Object, Vacant, pooled};
use crate::pointer::Ptr;
use crate::runtime::{self, Runtime};
use crate::threads::{is_threaded, lock};
use crate::transfer::{Direction, Transfer};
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

/// The request behind a handle. Dropping this leaves the request as it is.
pub(crate) enum Found {
    Object(Object<Request>),
    Token(ManuallyDrop<Request>),
}

impl Deref for Found {
    type Target = Request;

    fn deref(&self) -> &Request {
        match self {
            Self::Object(object) => object,
            Self::Token(request) => request,
        }
    }
}

impl Request {
    /// `None` for the constants.
    pub(crate) fn find(handle: MPI_Request) -> Result<Option<Found>> {
        if handle == SENT || handle == MPI_REQUEST_NULL {
            return Ok(None);
        }
        let found = match ReceiveToken::from_bits(handle.0 as u64) {
            Some(token) => Self::resume(token).map(|it| Found::Token(ManuallyDrop::new(it))),
            None => Object::find(handle.0).map(Found::Object),
        };
        found.map(Some).ok_or_else(|| invalid(handle))
    }

    fn resume(token: ReceiveToken) -> Option<Self> {
        let (worker, world) = runtime::direct(MPI_COMM_WORLD)?;
        // SAFETY: the C caller passes only handles that it was given, and this request is
        // neither dropped nor used beyond the call that found it.
        let transfer = Transfer::Direct(Direction::Receive, unsafe { worker.resume(token) }?);
        Some(Self {
            transfer: Some(transfer).into(),
            comm: CommRef::share(world),
            persistent: None,
        })
    }

    pub(crate) fn transfer(&self) -> Option<&Transfer> {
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
    pub(crate) fn cancel(&self) -> Result<()> {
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

    /// Fills in `status` if the request is over, without ending it, and says whether it is.
    pub(crate) fn peek(&self, status: Ptr<MPI_Status>) -> Result<bool> {
        let Some(transfer) = self.transfer() else {
            status.set_unless_null(MPI_Status::EMPTY);
            return Ok(true);
        };
        transfer.wait_until(Deadline::Now);
        transfer.outcome().map_or(Ok(false), |it| self.comm.report(it, status).map(|()| true))
    }
}

/// While this is held, no other thread starts or completes a request's transfer.
fn lock_transfers() -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    is_threaded().then(|| lock(&LOCK))
}

fn invalid(handle: MPI_Request) -> Error {
    error!(MPI_ERR_REQUEST, "{:#x} is not a request, or has been freed", handle.0)
}

/// Waits for a request, fills in `status`, and frees the request unless it is persistent.
#[inline(always)]
pub(crate) fn complete(
    runtime: &'static Runtime,
    handle: &Cell<MPI_Request>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let Some(token) = ReceiveToken::from_bits(handle.get().0 as u64) else {
        if handle.get() != SENT {
            return complete_object(handle, status);
        }
        handle.set(MPI_REQUEST_NULL);
        status.fill(|| MPI_Status::EMPTY);
        return Ok(());
    };
    // SAFETY: as in `Request::resume`.
    let done = runtime.worker.exclusive().and_then(|worker| unsafe { worker.try_finish(token) });
    let Some(done) = done else { return wait_for_token(token, handle, status) };
    handle.set(MPI_REQUEST_NULL);
    status.fill(|| MPI_Status::new(done.rank.0 as c_int, done.tag.0 as c_int, done.len));
    Ok(())
}

#[inline(never)]
fn wait_for_token(
    token: ReceiveToken,
    handle: &Cell<MPI_Request>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    if let Some((worker, world)) = runtime::direct(MPI_COMM_WORLD)
        // SAFETY: as in `Request::resume`.
        && let Some(receive) = unsafe { worker.resume(token) }
    {
        handle.set(MPI_REQUEST_NULL);
        return world.report_wait(receive, status);
    }
    Err(invalid(handle.get()))
}

#[inline(never)]
fn complete_object(handle: &Cell<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    let Some(request) = Object::<Request>::find(handle.get().0) else {
        status.set_unless_null(MPI_Status::EMPTY);
        return if handle.get() == MPI_REQUEST_NULL { Ok(()) } else { Err(invalid(handle.get())) };
    };
    if let (Some(Transfer::Direct(_, direct)), None) = (request.transfer(), &request.persistent) {
        handle.set(MPI_REQUEST_NULL);
        // SAFETY: these are all that the request owns, and are not dropped with it. Its handle is
        // gone. Taking them one by one keeps the rest of it from being copied.
        let (direct, comm) = unsafe {
            let parts = (ptr::read(direct), ptr::read(&request.comm));
            request.forget();
            parts
        };
        return comm.report_wait(direct, status);
    }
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
pub(crate) fn free(handle: &Cell<MPI_Request>) -> Result<()> {
    ensure!(handle.get() != MPI_REQUEST_NULL, MPI_ERR_REQUEST, "the request is null");
    let transfer = match Request::find(handle.get())? {
        // SAFETY: the handle is given up below.
        Some(Found::Object(object)) => unsafe { object.remove() }.transfer.into_inner(),
        _ => ReceiveToken::from_bits(handle.get().0 as u64).and_then(|token| {
            // SAFETY: as in `Request::resume`.
            let receive = unsafe { runtime::direct(MPI_COMM_WORLD)?.0.take_over(token) }?;
            Some(Transfer::Direct(Direction::Receive, receive))
        }),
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
