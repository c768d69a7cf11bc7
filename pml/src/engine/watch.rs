//! Making sure that a receive which has to wait would hear if its message can never come.

use super::op::{Id, Stage};
use super::peer::{Peer, Route};
use super::ticket::Ticket;
use super::{Engine, State};
use crate::{Error, Pattern, Rank, Result, Status};

impl State {
    /// Says why a receive from any source should not wait.
    pub(super) fn watch_all(&mut self) -> Result<()> {
        self.wildcards_used = true;
        match self.unreported.pop_front() {
            Some(failure) => Err(failure),
            None if self.is_alone() => Err(Error::NoPeers),
            None => Ok(()),
        }
    }

    pub(super) fn is_alone(&self) -> bool {
        self.peers.size > 1 && self.peers.gone >= self.peers.size - 1
    }

    /// Ends the receives from any source that are posted, and says whether there were any.
    pub(super) fn fail_wildcards(&mut self, error: &Error) -> bool {
        let mut from = 0;
        while let Some(id) = self.ops.next(&mut from, |op| op.stage == Stage::PostedAny) {
            self.ops[id].extra().bears_news = matches!(error, Error::PeerFailed { .. });
            self.fail(id, error.clone());
        }
        from > 0
    }

    /// A ticket for a receive that could not start.
    #[cold]
    pub(super) fn refuse_receive(&mut self, pattern: Pattern, error: Error) -> Ticket {
        let is_news = pattern.source().is_none() && matches!(error, Error::PeerFailed { .. });
        let ticket = self.refuse(error);
        if let Some(id) = ticket.id() {
            self.ops[id].extra().bears_news = is_news;
        }
        ticket
    }

    /// Passes the news of a failure on from a receive that nobody will wait for, unless the user
    /// has heard it from another.
    pub(super) fn repeat_failure(&mut self, id: Id) {
        let Some(extra) = &mut self.ops[id].extra else { return };
        if std::mem::take(&mut extra.bears_news)
            && let Some(error) = extra.error.clone()
            && error.rank().is_some_and(|rank| !self.peers[rank].failure_heard)
            && !self.unreported.contains(&error)
        {
            self.tell_wildcards(error);
        }
    }

    /// Notes that a receive from any source has given the user the failure in `outcome`.
    pub(super) fn note_failure_heard(&mut self, outcome: &Result<Status>) {
        if let Err(error @ Error::PeerFailed { rank, .. }) = outcome {
            self.peers[*rank].failure_heard = true;
            self.unreported.retain(|other| other != error);
        }
    }

    /// The same, but if there are none the next one is told.
    pub(super) fn tell_wildcards(&mut self, error: Error) {
        if !self.fail_wildcards(&error) {
            self.unreported.push_back(error);
        }
    }
}

impl Engine {
    /// Makes sure that the end of `rank` would be noticed, or says that it has been.
    pub(super) fn watch(&mut self, rank: Rank) -> Result<()> {
        self.state.peers.check(rank)?;
        let peer = self.state.peers.meet(rank);
        if let Route::Thwarted(error) = &peer.route {
            let error = error.clone();
            peer.route = Route::Unknown;
            return Err(error);
        }
        if peer.leaving && peer.gone().is_none() {
            return Err(Error::PeerClosed { rank });
        }
        if !peer.watched {
            self.contact(rank);
        }
        self.state.peers[rank].gone().cloned().map_or(Ok(()), Err)
    }

    /// A worker that waits for any source keeps a connection to someone. Otherwise it could not
    /// notice that every rank had ended without a word to it. Says whether it made one now.
    pub(super) fn seek_a_sender(&mut self) -> bool {
        let state = &self.state;
        let wanted = state.wildcards_used && state.phase.is_open() && state.endings.is_empty();
        if !wanted || self.has_a_sender() {
            return false;
        }
        // In turn, so that one rank that cannot be found does not hide the others.
        let peers = &mut self.state.peers;
        let ranks = (peers.sought.0 + 1..peers.size).chain(0..=peers.sought.0).map(Rank);
        let unknown = |peer: &Peer| peer.route.is_unknown() && !peer.leaving;
        let Some(rank) = ranks
            .filter(|&rank| rank != peers.me)
            .find(|&rank| peers.get(rank).is_none_or(unknown))
        else {
            return false;
        };
        peers.sought = rank;
        self.contact(rank);
        true
    }

    /// Whether there is a connection, up or being made, to another rank that may still send.
    pub(super) fn has_a_sender(&self) -> bool {
        let peers = &self.state.peers;
        let may_send =
            |(rank, peer): (_, &Peer)| rank != peers.me && !peer.leaving && !peer.links.is_empty();
        self.transports.links > 0 && (peers.gone == 0 || peers.iter().any(may_send))
    }
}
