//! Transfers that nobody will wait for: those of freed requests, and of abandoned send buffers.

use std::sync::Mutex;

use pml::Context;

use crate::error::Result;
use crate::threads::lock;
use crate::transfer::Transfer;

/// Keeps transfers until they are over. Dropping a receive would cancel it or put its message back.
struct Background {
    /// Each with the context of its communicator.
    transfers: Vec<(Transfer, Context)>,
    /// How many were left when finished ones were last removed. That is next done at twice this
    /// number, so the cost for each transfer is constant.
    unfinished: usize,
    first_error: Option<pml::Error>,
}

// SAFETY: threads share the library only when every transfer is on a `pml::Handle`.
unsafe impl Send for Background {}

static BACKGROUND: Mutex<Background> =
    Mutex::new(Background { transfers: Vec::new(), unfinished: 0, first_error: None });

pub(crate) fn push(transfer: Transfer, context: Context) {
    if let Transfer::Pair(pair) = transfer {
        return <[Transfer; 2]>::from(*pair).into_iter().for_each(|half| push(half, context));
    }
    let all = &mut *lock(&BACKGROUND);
    all.transfers.push((transfer, context));
    if all.transfers.len() > 2 * all.unfinished {
        let over = all.transfers.extract_if(.., |(transfer, _)| transfer.is_over()).collect();
        all.first_error = all.first_error.take().or(end(over).err());
        all.unfinished = all.transfers.len();
    }
}

/// Cancels the receives that nothing has matched, waits for the rest, and gives their first error.
fn end(transfers: Vec<(Transfer, Context)>) -> pml::Result<()> {
    transfers.iter().for_each(|(transfer, _)| transfer.cancel_receive());
    let outcomes = transfers.into_iter().map(|(it, _)| match (it.is_receive(), it.wait()) {
        (_, Ok(_) | Err(pml::Error::Cancelled)) => Ok(()),
        // The ranks that could have matched it have finalized, which is as good as cancelling.
        (true, Err(pml::Error::PeerClosed { .. } | pml::Error::NoPeers)) => Ok(()),
        (_, Err(error)) => Err(error),
    });
    Vec::from_iter(outcomes).into_iter().collect()
}

/// Ends the transfers of one communicator, once all of its messages have arrived.
pub(crate) fn finish_in(context: Context) -> Result<()> {
    let own = lock(&BACKGROUND).transfers.extract_if(.., |it| it.1 == context).collect();
    Ok(end(own)?)
}

/// The same for all, at `MPI_Finalize`, with the first error that any has had. Sends that are not
/// over are left to the worker's close, because a receiver refuses unmatched messages only when it
/// closes too.
pub(crate) fn finish() -> Result<()> {
    let all = &mut *lock(&BACKGROUND);
    let mut transfers = std::mem::take(&mut all.transfers);
    transfers.retain(|(transfer, _)| transfer.is_receive() || transfer.is_over());
    let ended = end(transfers);
    Ok(all.first_error.take().map_or(ended, Err)?)
}
