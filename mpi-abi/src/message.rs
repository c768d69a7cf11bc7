//! The request of a send or a receive that is not a token.

use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard};

use pml::{Dest, Pattern};

use crate::abi::*;
use crate::comm::Comm;
use crate::datatype::Data;
use crate::error::{Result, ensure, error};
use crate::mode::Mode;
use crate::threads::{is_threaded, lock};
use crate::transfer::Transfer;
use crate::worker::AnyWorker;

pub(crate) struct Message {
    /// `None` while a persistent request is inactive.
    transfer: UnsafeCell<Option<Transfer>>,
    persistent: Option<Box<Persistent>>,
}

/// What a persistent request starts. A peer of `None` is `MPI_PROC_NULL`.
pub(crate) enum Persistent {
    Send(Mode, Option<Dest>, Data),
    Receive(Option<Pattern>, Data),
}

/// While this is held, no other thread starts or completes a request's transfer.
fn lock_transfers() -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    is_threaded().then(|| lock(&LOCK))
}

impl Message {
    #[inline(always)]
    pub(crate) fn started(transfer: Transfer) -> Self {
        Self { transfer: Some(transfer).into(), persistent: None }
    }

    pub(crate) fn inactive(persistent: Persistent) -> Self {
        Self { transfer: None.into(), persistent: Some(Box::new(persistent)) }
    }

    pub(crate) fn is_persistent(&self) -> bool {
        self.persistent.is_some()
    }

    /// The reference must not outlast the call that asks for it.
    pub(crate) fn transfer(&self) -> Option<&Transfer> {
        // SAFETY: it changes only when the request is started, completed or freed, which the
        // standard forbids during any other use but cancelling, which takes `lock_transfers`.
        unsafe { &*self.transfer.get() }.as_ref()
    }

    pub(crate) fn take_transfer(&self) -> Option<Transfer> {
        self.replace_transfer(None)
    }

    pub(crate) fn into_transfer(self) -> Option<Transfer> {
        self.transfer.into_inner()
    }

    fn replace_transfer(&self, transfer: Option<Transfer>) -> Option<Transfer> {
        let _guard = lock_transfers();
        // SAFETY: as in `transfer`, whose callers have finished with the reference.
        unsafe { self.transfer.get().replace(transfer) }
    }

    /// Cancels its transfer, which another thread may be waiting for and about to end.
    pub(crate) fn cancel(&self) -> Result<()> {
        let _guard = lock_transfers();
        ensure!(
            self.transfer().is_none_or(Transfer::try_cancel),
            MPI_ERR_REQUEST,
            "a send-receive cannot be cancelled; use MPI_Isend and MPI_Irecv, which can"
        );
        Ok(())
    }

    pub(crate) fn start(&self, worker: &'static AnyWorker, comm: &Comm) -> Result<()> {
        let transfer = match (self.persistent.as_deref(), self.transfer()) {
            (Some(Persistent::Send(mode, dest, data)), None) => {
                mode.start((worker, comm), *dest, data)?
            }
            (Some(Persistent::Receive(from, data)), None) => worker.irecv(*from, data),
            _ => return Err(error!(MPI_ERR_REQUEST, "the request is active, or not persistent")),
        };
        self.replace_transfer(Some(transfer));
        Ok(())
    }
}
