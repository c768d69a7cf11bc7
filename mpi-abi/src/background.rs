//! Transfers that nobody will wait for: those of freed requests, and of abandoned send buffers.

use std::mem;
use std::sync::Mutex;

use crate::error::Result;
use crate::threads::lock;
use crate::transfer::Transfer;

/// Keeps transfers until they are over. Dropping a receive would cancel it or put its message back.
#[derive(Default)]
struct Background {
    transfers: Vec<Transfer>,
    /// How many were left when finished ones were last removed. That is next done at twice this
    /// number, so the cost for each transfer is constant.
    unfinished: usize,
    first_error: Option<pml::Error>,
}

// SAFETY: threads share the library only when every transfer is on a `pml::Handle`.
unsafe impl Send for Background {}

static BACKGROUND: Mutex<Option<Background>> = Mutex::new(None);

pub(crate) fn push(transfer: Transfer) {
    lock(&BACKGROUND).get_or_insert_default().push(transfer);
}

/// For `MPI_Finalize` once every message has arrived, and gives the first error that any has had.
/// Receives that have matched get their data, and the others are cancelled. Sends that are not over
/// are left to the worker's close, because a receiver refuses unmatched messages only when it
/// closes too.
pub(crate) fn finish() -> Result<()> {
    let mut all = lock(&BACKGROUND).take().unwrap_or_default();
    all.transfers.retain(|transfer| transfer.is_receive() || transfer.is_over());
    all.transfers.iter().for_each(Transfer::cancel_receive);
    mem::take(&mut all.transfers).into_iter().for_each(|transfer| all.wait_for(transfer));
    all.first_error.map_or(Ok(()), |error| Err(error.into()))
}

impl Background {
    fn push(&mut self, transfer: Transfer) {
        if let Transfer::Pair(pair) = transfer {
            return <[Transfer; 2]>::from(*pair).into_iter().for_each(|half| self.push(half));
        }
        self.transfers.push(transfer);
        if self.transfers.len() > 2 * self.unfinished {
            let over: Vec<_> = self.transfers.extract_if(.., |it| it.is_over()).collect();
            over.into_iter().for_each(|transfer| self.wait_for(transfer));
            self.unfinished = self.transfers.len();
        }
    }

    fn wait_for(&mut self, transfer: Transfer) {
        let is_receive = transfer.is_receive();
        match transfer.wait() {
            Ok(_) | Err(pml::Error::Cancelled) => {}
            // The ranks that could have matched it have finalized, which is as good as cancelling.
            Err(pml::Error::PeerClosed { .. } | pml::Error::NoPeers) if is_receive => {}
            Err(error) => _ = self.first_error.get_or_insert(error),
        }
    }
}
