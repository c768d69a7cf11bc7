//! Leaving the job.

use super::Engine;
use super::op::{Id, Stage};
use super::outbox::Out;
use super::peer::Route;
use super::route::Directory;
use super::transports::Transports;
use super::wire::{FIN, Fin};
use crate::matching::Posted;
use crate::{Error, Rank, Result};

#[derive(Debug)]
pub(super) enum Phase {
    Open,
    /// These operations are being seen through.
    Finishing(Vec<Id>),
    /// The transports are delivering what they have accepted.
    Parting,
    Closed(Result<()>),
}

impl Phase {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self, Self::Finishing(_) | Self::Parting)
    }
}

impl Engine {
    /// Stops taking operations. Messages that nothing has received are turned down, so that two
    /// ranks that close with offers to each other do not wait for ever.
    pub(crate) fn begin_close(&mut self) {
        let state = &mut self.state;
        if !state.phase.is_open() {
            return;
        }
        state.phase = Phase::Finishing(Vec::new());
        for peer in state.peers.iter_mut() {
            (peer.direct, peer.watched) = (0, false);
            peer.queue.retain(|out| !matches!(out, Out::Credit(_)));
        }
        for id in state.ops.select(|op| matches!(op.stage, Stage::Posted | Stage::PostedAny)) {
            state.fail(id, Error::Closed);
        }
        for entry in state.unexpected.entries().collect::<Vec<_>>() {
            state.unexpected.unlink(entry);
            state.discard(entry, Fin::CLOSING);
        }
        // These entries are their messages' to free, but no longer stand for anything.
        for entry in std::mem::take(&mut state.claimed) {
            let rank = Rank(state.unexpected.get(entry).0.rank);
            if let Some(send) = std::mem::take(state.unexpected.payload_mut(entry)).offered_send() {
                state.reply(rank, FIN, Fin { send, verdict: Fin::CLOSING });
            }
        }
        state.phase = Phase::Finishing(state.ops.select(|op| op.stage != Stage::Done));
        self.chores();
    }

    pub(super) fn advance_close(&mut self) {
        let state = &mut self.state;
        if let Phase::Finishing(ids) = &mut state.phase {
            let mut is_over = |id| state.ops.live(id).is_none_or(|op| op.stage == Stage::Done);
            while ids.pop_if(|id| is_over(*id)).is_some() {}
            if ids.is_empty() && state.peers.iter().all(|(_, peer)| peer.queue.is_empty()) {
                state.phase = Phase::Parting;
            }
        }
        if !matches!(state.phase, Phase::Parting) {
            return;
        }
        let mut pending = !state.endings.is_empty();
        for slot in &mut self.transports.slots {
            pending |= slot.transport.get_mut().close().is_pending();
        }
        if pending {
            return;
        }
        if self.settings.report {
            self.report();
        }
        let delivered = self.state.undelivered.take().map_or(Ok(()), Err);
        self.shut_down();
        let left = match std::mem::replace(&mut self.directory, Directory::None) {
            Directory::Launcher(client) => client.finalize().map_err(Error::setup),
            _ => Ok(()),
        };
        self.state.phase = Phase::Closed(delivered.and(left));
    }

    /// How the close went, once it is over.
    pub(crate) fn closed(&self) -> Option<Result<()>> {
        if let Phase::Closed(outcome) = &self.state.phase { Some(outcome.clone()) } else { None }
    }

    /// Lets go of every buffer now, whatever is in flight.
    pub(super) fn shut_down(&mut self) {
        self.transports = Transports::default();
        let state = &mut self.state;
        (state.phase, state.stirred) = (Phase::Closed(Err(Error::Closed)), true);
        state.posted = Posted::default();
        (state.backlog, state.endings, state.settling, state.writes) = Default::default();
        (state.transfers, state.memory_transfers) = (0, 0);
        for peer in state.peers.iter_mut() {
            (peer.route, peer.direct, peer.watched) = (Route::Gone(Error::Closed), 0, false);
            (peer.queue, peer.streams, peer.links, peer.inflow) = Default::default();
        }
        for id in state.ops.select(|op| op.stage != Stage::Done) {
            state.ops[id].set_error(Error::Closed);
            state.ops[id].extra().reads.clear();
            state.complete(id);
        }
    }

    /// Asks the process manager, if there is one, to end the whole job.
    pub(crate) fn abort(&mut self, status: i32, message: &str) {
        if let Directory::Launcher(client) = &mut self.directory {
            client.abort(status, message);
        }
    }
}
