//! Ending the collectives of a communicator for good, and telling its other members.
//!
//! A notice follows all that its sender has sent for earlier collectives. So a member meets it only
//! in a collective in which it would otherwise wait for that sender for ever.

use std::time::Duration;

use pml::Deadline;

use super::NO_DATA;
use crate::comm::Comm;
use crate::deaths;
use crate::error::Error;
use crate::fault::{Fault, REVOKED};
use crate::worker::AnyWorker;

/// How long a call waits for its notices to leave. Any that have not go on in later calls.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes every later collective on `comm` fail here, and elsewhere if it needs this rank.
#[cold]
pub(super) fn revoke(worker: &'static AnyWorker, comm: &Comm, fault: Fault) {
    let fault = Fault { revokes: true, ..fault };
    if !comm.failures.revoke(fault) {
        return;
    }
    let others = (0..comm.size()).filter(|&member| member != comm.rank());
    let notify = |member| {
        let send = |tag| worker.isend(comm.collective_dest(member, tag), &NO_DATA);
        [fault.to_tag(), REVOKED].map(|tag| (comm.process(member), send(tag)))
    };
    let notices: Vec<_> = others.flat_map(notify).collect();
    let until = Deadline::from(NOTICE_TIMEOUT);
    for (process, notice) in notices {
        // A member that cannot be told must not be left waiting either.
        if notice.wait_until(until) && notice.wait() == Err(pml::Error::OutOfMemory) {
            worker.disconnect(process);
        }
    }
}

/// Revokes a new communicator that this rank must give up because of `error`, although other
/// members may have been given theirs.
pub(crate) fn revoke_new(worker: &'static AnyWorker, comm: &Comm, parent: &Comm, error: &Error) {
    let own = Fault { rank: comm.process(comm.rank()), class: error.class(), revokes: true };
    revoke(worker, comm, parent.failures.revoked().unwrap_or(own));
}

/// Called when the program frees `comm`. After an error it may have skipped collectives that other
/// members have entered, so they are told.
pub(crate) fn revoke_if_failed(worker: &'static AnyWorker, comm: &Comm) {
    revoke_if_failed_since(worker, comm, comm.failures.earlier_deaths());
}

/// The same for every communicator that is left at `MPI_Finalize`.
pub(crate) fn revoke_all_failed(worker: &'static AnyWorker) {
    Comm::all().iter().for_each(|comm| revoke_if_failed_since(worker, comm, 0));
}

fn revoke_if_failed_since(worker: &'static AnyWorker, comm: &Comm, earlier_deaths: usize) {
    let death = deaths::after(earlier_deaths).map(Fault::death);
    if let Some(fault) = death.or(comm.failures.first_failure()) {
        revoke(worker, comm, fault);
    }
}

/// Whether `member` has revoked `comm`.
pub(super) fn has_revoked(worker: &AnyWorker, comm: &Comm, member: usize) -> bool {
    let notice = comm.collective_source(member, Some(REVOKED));
    matches!(worker.probe(notice, Deadline::Now), Ok(Some(_)))
}

/// Why `member` has revoked `comm`, if it has. Its messages before the notice are discarded.
#[cold]
pub(super) fn read_notice(worker: &AnyWorker, comm: &Comm, member: usize) -> Option<Fault> {
    while has_revoked(worker, comm, member) {
        let received = worker.recv(comm.collective_source(member, None), &NO_DATA);
        match received.map(|status| Fault::from_tag(status.tag)) {
            Ok(Some(fault)) if fault.revokes => return Some(fault),
            Err(pml::Error::OutOfMemory) => break,
            _ => {}
        }
    }
    None
}
