//! One rank's part in one collective: its transfers, and all that happens when something fails.
//!
//! An algorithm never returns early. It makes the same calls whatever has gone wrong, and does its
//! local work inside [`Collective::attempt`]. The `Collective` decides what those calls do:
//!
//! - After a local error, such as a bad argument, truncation or a failed allocation, each send
//!   carries the fault instead of data and each receive discards its message. Ranks that receive
//!   the fault do the same. Every message is still matched, so later collectives work.
//! - After a failed transfer, as with a dead rank, messages can no longer be paired off. The rank
//!   [revokes](super::revoke) the communicator, takes back what it has started, and does no more.

use std::cell::{Cell, OnceCell};
use std::time::Duration;

use pml::{Dest, Rank, Status, Tag};

use super::NO_DATA;
use super::revoke::{has_revoked, read_notice, revoke};
use crate::abi::*;
use crate::comm::{Comm, CommRef};
use crate::datatype::Data;
use crate::error::{Error, Result, error};
use crate::fault::{Fault, REVOKED, SHORT_ALGORITHM};
use crate::runtime;
use crate::transfer::{Outcome, Transfer};
use crate::worker::AnyWorker;

/// A send that is waiting checks whether its receiver has revoked the communicator, at intervals
/// that double from the first of these to the second.
const FIRST_CHECK: Duration = Duration::from_millis(10);
const SLOWEST_CHECK: Duration = Duration::from_millis(500);

/// One call of a collective operation on this rank.
#[must_use = "`finish` says how the collective went"]
pub(crate) struct Collective {
    pub(crate) worker: &'static AnyWorker,
    pub(crate) comm: CommRef,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Whether a failed transfer revokes the communicator. If not, it is passed on as a local error
    /// is, so that this rank still waits for those that are alive.
    may_revoke: bool,
    state: Cell<State>,
    /// The first error, which is the one that the program gets.
    error: OnceCell<Error>,
    /// [`SHORT_ALGORITHM`] or zero.
    algorithm: Cell<u32>,
    needs_exact_lengths: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Working,
    /// Passing a fault on in place of data.
    Failed(Fault),
    /// Starting no more transfers.
    Stopped,
}

impl Collective {
    /// Fails if the communicator has been revoked.
    pub(crate) fn new(comm: MPI_Comm) -> Result<Self> {
        let (worker, comm) = runtime::enter(comm)?;
        if let Some(fault) = comm.failures.revoked() {
            return Err(fault.into());
        }
        Ok(Self::on(worker, comm, true))
    }

    /// For the barrier in `MPI_Finalize`, which goes through all its rounds whatever fails.
    pub(crate) fn for_finalize(worker: &'static AnyWorker, world: &Comm) -> Result<Self> {
        Ok(Self::on(worker, world.for_finalize()?, false))
    }

    fn on(worker: &'static AnyWorker, comm: CommRef, may_revoke: bool) -> Self {
        Self {
            worker,
            may_revoke,
            rank: comm.rank(),
            size: comm.size(),
            comm,
            state: Cell::new(State::Working),
            error: OnceCell::new(),
            algorithm: Cell::new(0),
            needs_exact_lengths: Cell::new(false),
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.error.into_inner().map_or(Ok(()), Err)
    }

    /// Without a valid root this rank cannot know its peers, so it takes no part at all.
    pub(crate) fn root(&self, root: c_int) -> Result<usize> {
        let size = self.size;
        let valid = usize::try_from(root).ok().filter(|&root| root < size);
        valid.ok_or_else(|| {
            self.comm.failures.note_failure(self.own_fault(MPI_ERR_ROOT));
            error!(MPI_ERR_ROOT, "there is no rank {root} in a communicator of {size}")
        })
    }

    /// Does local work, unless the collective has failed. The default stands in for its result
    /// in that case, or if the work fails.
    #[inline]
    pub(crate) fn attempt<T: Default>(&self, work: impl FnOnce() -> Result<T>) -> T {
        if self.has_failed() {
            return T::default();
        }
        work().unwrap_or_else(|error| {
            self.fail_locally(error);
            T::default()
        })
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.state.get() != State::Working
    }

    /// Marks this rank's messages as those of the algorithm for short data. A rank that receives a
    /// message with the other mark than its own fails, and counts as marked from then on.
    pub(super) fn choose_short_algorithm(&self) {
        self.algorithm.set(SHORT_ALGORITHM);
    }

    pub(super) fn is_short_algorithm(&self) -> bool {
        self.algorithm.get() == SHORT_ALGORITHM
    }

    /// Makes a message that is shorter than its buffer an error. An algorithm asks for this if it
    /// would otherwise compute with bytes that never came, or take one block for another.
    pub(super) fn require_exact_lengths(&self) {
        self.needs_exact_lengths.set(true);
    }

    pub(super) fn send(&self, to: usize, data: &Data) {
        self.check_send(to, self.send_now(to, data));
    }

    pub(super) fn recv(&self, from: usize, data: &Data) {
        if let Some(data) = self.payload(data) {
            let received = self.worker.recv(self.comm.collective_source(from, None), data);
            self.check_receive(received.map(Some), data.len());
        }
    }

    pub(super) fn exchange(&self, to: usize, outgoing: &Data, from: usize, incoming: &Data) {
        let receive = self.start_receive(from, incoming);
        let sent = self.send_now(to, outgoing);
        // The receive may have matched the notice that explains a failed send, so it comes first.
        self.finish_receive(receive);
        self.check_send(to, sent);
    }

    /// Starts a send to each of several ranks, and waits for them all.
    pub(super) fn send_all(&self, messages: impl Iterator<Item = (usize, Data)>) {
        let mut pending = Vec::new();
        for (to, data) in messages {
            let send = self.start_send(to, &data);
            if send.has_succeeded() {
                self.check_send(to, send.wait());
            } else {
                pending.push((to, send));
            }
        }
        for (to, send) in pending {
            self.check_send(to, self.wait_for_send(to, send));
        }
    }

    /// Starts a receive from each of several ranks, and waits for them all.
    pub(super) fn recv_all(&self, messages: impl Iterator<Item = (usize, Data)>) {
        let receives: Vec<_> =
            messages.map(|(from, data)| self.start_receive(from, &data)).collect();
        receives.into_iter().for_each(|receive| self.finish_receive(receive));
    }

    /// What a transfer of `data` is to move, or `None` if there is to be no transfer.
    #[inline]
    fn payload<'a>(&self, data: &'a Data) -> Option<&'a Data> {
        match self.state.get() {
            State::Working => Some(data),
            State::Failed(_) => Some(&NO_DATA),
            State::Stopped => None,
        }
    }

    #[inline]
    fn dest(&self, to: usize) -> Dest {
        let fault = if let State::Failed(fault) = self.state.get() { fault.to_tag().0 } else { 0 };
        self.comm.collective_dest(to, Tag(fault | self.algorithm.get()))
    }

    #[inline]
    fn start_send(&self, to: usize, data: &Data) -> Transfer {
        self.payload(data).map_or(Transfer::Null, |data| self.worker.isend(self.dest(to), data))
    }

    /// An empty message never waits for its receive, so it needs no request to take it back with.
    #[inline]
    fn send_now(&self, to: usize, data: &Data) -> Outcome {
        match self.payload(data) {
            Some(data) if data.len() == 0 => self.worker.send(self.dest(to), data).map(|()| None),
            _ => self.wait_for_send(to, self.start_send(to, data)),
        }
    }

    /// Gives the receive, and the length of its buffer.
    #[inline]
    fn start_receive(&self, from: usize, data: &Data) -> (Transfer, usize) {
        let Some(data) = self.payload(data) else { return (Transfer::Null, 0) };
        (self.worker.irecv(Some(self.comm.collective_source(from, None)), data), data.len())
    }

    /// A rank that has revoked the communicator posts no more receives, so a send to it is
    /// retracted.
    #[inline]
    fn wait_for_send(&self, to: usize, send: Transfer) -> Outcome {
        let mut interval = FIRST_CHECK;
        while !send.is_over() {
            let is_stopped = self.state.get() == State::Stopped;
            if !is_stopped && send.wait_until(interval.into()) {
                break;
            }
            if is_stopped || has_revoked(self.worker, &self.comm, to) {
                send.retract();
                break;
            }
            interval = SLOWEST_CHECK.min(2 * interval);
        }
        send.wait()
    }

    #[inline]
    fn check_send(&self, to: usize, sent: Outcome) {
        if let Err(error) = sent
            && self.state.get() != State::Stopped
        {
            if !self.may_revoke && !is_peer_gone(&error) {
                // No notice will follow, so only this keeps the receiver from waiting for ever.
                self.worker.disconnect(self.comm.process(to));
            }
            match read_notice(self.worker, &self.comm, to) {
                Some(fault) => self.fail(fault.into(), fault),
                None => self.fail_transfer(error),
            }
        }
    }

    #[inline]
    fn finish_receive(&self, (receive, len): (Transfer, usize)) {
        if self.state.get() == State::Stopped {
            receive.cancel_receive();
        }
        self.check_receive(receive.wait(), len);
    }

    #[inline]
    fn check_receive(&self, received: Outcome, expected: usize) {
        match received {
            Ok(Some(status)) if status.tag.0 == self.algorithm.get() && status.len == expected => {}
            _ => self.check_unusual_receive(received, expected),
        }
    }

    #[cold]
    fn check_unusual_receive(&self, received: Outcome, expected: usize) {
        let Status { rank, tag, len, .. } = match received {
            _ if self.state.get() == State::Stopped => return,
            Ok(None) => return,
            Ok(Some(status)) => status,
            Err(error @ pml::Error::Truncated { status, .. }) => {
                self.fail_locally(error.into());
                status
            }
            Err(error) => return self.fail_transfer(error),
        };
        // The fault that should have come before this tag could not be sent.
        let unexplained = Fault { rank, class: MPI_ERR_OTHER, revokes: true };
        if let Some(fault) = Fault::from_tag(tag).or((tag == REVOKED).then_some(unexplained)) {
            self.fail(fault.into(), fault);
        }
        if tag.0 & SHORT_ALGORITHM != self.algorithm.get() {
            self.choose_short_algorithm();
            self.fail_locally(error!(MPI_ERR_TRUNCATE, "the blocks of {rank} have another length"));
        }
        if len < expected && self.needs_exact_lengths.get() {
            self.fail_locally(error!(
                MPI_ERR_COUNT,
                "{rank} sent {len} bytes instead of {expected}"
            ));
        }
    }

    fn process(&self) -> Rank {
        self.comm.process(self.rank)
    }

    fn own_fault(&self, class: c_int) -> Fault {
        Fault { rank: self.process(), class, revokes: false }
    }

    #[cold]
    fn fail_locally(&self, error: Error) {
        let fault = self.own_fault(error.class());
        self.fail(error, fault);
    }

    #[cold]
    fn fail_transfer(&self, error: pml::Error) {
        let (rank, error) = (error.rank().unwrap_or(self.process()), Error::from(error));
        let fault = Fault { rank, class: error.class(), revokes: true };
        self.fail(error, fault);
    }

    #[cold]
    fn fail(&self, error: Error, fault: Fault) {
        let _ = self.error.set(error);
        if self.comm.handler() != MPI_ERRORS_RETURN {
            // The job is about to end. If other ranks were told, their errors would hide the cause.
            self.state.set(State::Stopped);
        } else if fault.revokes && self.may_revoke {
            self.state.set(State::Stopped);
            revoke(self.worker, &self.comm, fault);
        } else if !self.has_failed() {
            self.state.set(State::Failed(fault));
            self.comm.failures.note_failure(fault);
        }
    }
}

fn is_peer_gone(error: &pml::Error) -> bool {
    use pml::Error::*;
    matches!(error, PeerFailed { .. } | PeerClosed { .. } | Unreachable { .. })
}
