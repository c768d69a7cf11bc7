//! The end of a peer: noticing it, and failing what depended on it and nothing else.

use super::op::Stage;
use super::peer::Route;
use super::transfer::Ending;
use super::transports::LinkId;
use super::{Engine, State};
use crate::{Error, Rank, Result};

impl State {
    /// Has `rank` declared gone, once what it sent on other links has been taken in.
    pub(super) fn end_soon(&mut self, rank: Rank, error: Error) {
        let ending = &mut self.peers[rank].ending;
        if !matches!(ending, Some(Error::PeerFailed { .. })) {
            *ending = Some(error);
        }
        self.endings.push(rank);
        self.chores = true;
    }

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
}

impl Engine {
    /// Makes sure that the end of `rank` would be noticed, or says that it has been.
    pub(super) fn watch(&mut self, rank: Rank) -> Result<()> {
        self.state.peers.check(rank)?;
        if !self.state.peers.meet(rank).watched {
            self.contact(rank);
        }
        self.state.peers[rank].gone().cloned().map_or(Ok(()), Err)
    }

    /// A worker that waits for any source keeps a connection to someone. Otherwise it could not
    /// notice that every rank had ended without a word to it. Says whether it made one now.
    pub(super) fn seek_a_sender(&mut self) -> bool {
        let state = &self.state;
        if !state.wildcards_used || self.transports.links > 0 || !state.phase.is_open() {
            return false;
        }
        let (me, size) = (state.peers.me.0, state.peers.size);
        let unknown = |&rank: &Rank| {
            state.peers.get(rank).is_none_or(|peer| matches!(peer.route, Route::Unknown))
        };
        let next = (me + 1..size).chain(0..me).map(Rank).find(unknown);
        next.inspect(|&rank| self.contact(rank)).is_some()
    }

    /// A connection closed, or failed for `cause`.
    #[cold]
    pub(super) fn link_ended(&mut self, link: LinkId, cause: Option<btl::Error>) {
        let Some(rank) = self.remove_link(link) else { return };
        self.state.peers[rank].said_goodbye |= cause.is_none();
        let error = match cause {
            Some(cause) => Error::PeerFailed { rank, transport: self.transports.name(link), cause },
            None => Error::PeerClosed { rank },
        };
        self.state.end_soon(rank, error);
    }

    pub(super) fn judge_endings(&mut self) {
        if self.state.endings.is_empty() {
            return;
        }
        let endings = std::mem::take(&mut self.state.endings);
        self.state.stirred = true;
        self.drain_transports();
        self.drain_own_messages();
        for rank in endings {
            let peer = &mut self.state.peers[rank];
            let Some(error) = peer.ending.take() else { continue };
            let link_up = peer.links_up().next();
            match (error, link_up) {
                // Its other links are still delivering, and each will end in turn.
                (_, Some(_)) if peer.said_goodbye => {}
                _ if peer.said_goodbye => self.lose(rank, Error::PeerClosed { rank }),
                // We found no way there, but it found one here.
                (Error::Unreachable { .. }, Some((link, limits))) => {
                    self.choose(rank, link, limits)
                }
                (error, _) => self.lose(rank, error),
            }
        }
    }

    /// Drops a peer that has broken the protocol, or whose messages cannot be kept.
    #[cold]
    pub(super) fn cut_off(&mut self, rank: Rank, link: LinkId, cause: btl::Error) {
        self.lose(rank, Error::PeerFailed { rank, transport: self.transports.name(link), cause });
    }

    fn lose(&mut self, rank: Rank, error: Error) {
        let is_me = rank == self.state.peers.me;
        let peer = self.state.peers.meet(rank);
        if peer.gone().is_some() {
            return;
        }
        tracing::debug!(rank = rank.0, %error, "peer gone");
        (peer.route, peer.direct, peer.watched) = (Route::Gone(error.clone()), 0, false);
        (peer.queue, peer.streams, peer.candidates, peer.ending) = Default::default();
        for link in std::mem::take(&mut peer.links) {
            self.transports.count_link(link.id, -1);
            if let Some(transport) = self.transports.btl(link.id) {
                transport.disconnect(link.id.peer);
            }
        }
        let failed = matches!(error, Error::PeerFailed { .. });
        if failed && peer.sent_to {
            self.state.undelivered.get_or_insert_with(|| error.clone());
        }
        self.state.peers.gone += u32::from(!is_me);
        self.state.counters.failed_peers += u64::from(failed);

        self.state.break_inflow(rank, error.clone());
        let with_peer = |op: &super::op::Op| op.stage != Stage::PostedAny && op.key.rank == rank.0;
        for id in self.state.ops.select(|op| op.is_active() && with_peer(op)) {
            self.withdraw(id, Ending::Abandoned);
            self.state.fail(id, error.clone());
        }

        // The awaited message may have been this peer's to send, so wildcards hear of it, once.
        if failed || self.state.is_alone() {
            let error = if failed { error } else { Error::NoPeers };
            let wildcards = self.state.ops.select(|op| op.stage == Stage::PostedAny);
            for &id in &wildcards {
                self.state.fail(id, error.clone());
            }
            if failed && wildcards.is_empty() {
                self.state.unreported.push_back(error);
            }
        }
    }
}
