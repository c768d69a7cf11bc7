//! The end of a peer: noticing it, and failing what depended on it and nothing else.

use super::close::Phase;
use super::op::{Op, Stage};
use super::peer::Route;
use super::transfer::Ending;
use super::transports::LinkId;
use super::{Engine, State};
use crate::error::OutOfMemory;
use crate::{Error, Rank};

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

    /// Gives up on `rank`, since there is no memory to note something that it waits for.
    #[cold]
    pub(super) fn starve(&mut self, rank: Rank) {
        if !matches!(self.peers[rank].ending, Some(Error::PeerFailed { .. })) {
            let cause = OutOfMemory.into();
            self.peers[rank].banned = true;
            self.end_soon(rank, Error::PeerFailed { rank, transport: "pml", cause });
        }
    }
}

impl Engine {
    /// Ends the receives that wait for a new message from `rank`, and the sends that it would
    /// discard. Its offers can still be taken.
    pub(super) fn on_leaving(&mut self, rank: Rank) -> btl::Result<()> {
        let state = &mut self.state;
        let peer = &mut state.peers[rank];
        if peer.leaving || peer.gone().is_some() {
            return Ok(());
        }
        (peer.leaving, peer.watched, peer.direct) = (true, false, 0);
        state.peers.gone += 1;
        let mut from = 0;
        let waits =
            |op: &Op| matches!(op.stage, Stage::Posted | Stage::Queued) && op.key.rank == rank.0;
        while let Some(id) = state.ops.next(&mut from, waits) {
            state.fail(id, Error::PeerClosed { rank });
        }
        if state.is_alone() {
            self.drain_own_messages();
            self.state.fail_wildcards(&Error::NoPeers);
        }
        self.fetch_buffered(rank);
        Ok(())
    }

    /// A connection closed, or failed for `cause`.
    #[cold]
    pub(super) fn link_ended(&mut self, link: LinkId, cause: Option<btl::Error>) {
        let Some(rank) = self.remove_link(link) else { return };
        self.state.peers[rank].said_goodbye |= cause.is_none();
        self.state.peers[rank].ended.push(link);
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
                (error @ Error::Unreachable { .. }, None) => self.end_search(rank, error),
                (error, _) => self.lose(rank, error),
            }
        }
    }

    /// Gives up on reaching `rank`: for good, or for now if the fault may be ours or may pass.
    fn end_search(&mut self, rank: Rank, error: Error) {
        let state = &mut self.state;
        let peer = &mut state.peers[rank];
        peer.candidates = match &mut peer.route {
            Route::Trying(search) if search.is_inconclusive() => {
                std::mem::take(&mut search.postponed).into()
            }
            _ => return self.lose(rank, error),
        };
        (peer.route, peer.watched, peer.in_backlog) = (Route::Unknown, false, false);
        peer.queue.clear();
        peer.flushes_answered = peer.flushes_sent;
        state.backlog.retain(|&waiting| waiting != rank);

        let told = self.fail_operations_with(rank, &error);
        let state = &self.state;
        if state.wildcards_used && state.peers.sought == rank && !self.has_a_sender() {
            // The next receive from any source takes the search up again.
            self.state.wildcards_used = false;
            self.state.tell_wildcards(error);
        } else if !told {
            self.state.peers[rank].route = Route::Thwarted(error);
        }
    }

    /// Says whether there were any.
    fn fail_operations_with(&mut self, rank: Rank, error: &Error) -> bool {
        let with_peer = |op: &Op| op.stage != Stage::PostedAny && op.key.rank == rank.0;
        let mut from = 0;
        while let Some(id) = self.state.ops.next(&mut from, |op| op.is_active() && with_peer(op)) {
            self.withdraw(id, Ending::Abandoned);
            self.state.fail(id, error.clone());
        }
        from > 0
    }

    /// Drops a peer that would wait for ever for a message that could not be sent because of
    /// `cause`, so that it sees this rank fail. Says whether it was still there to wait.
    pub(crate) fn forsake(&mut self, rank: Rank, cause: &Error) -> bool {
        // The close tells the peer, and may still have messages to see through to it.
        if !self.state.phase.is_open() {
            return true;
        }
        let peer = self.state.peers.meet(rank);
        let waiting = peer.gone().is_none() && !peer.leaving;
        if waiting {
            let attempts = format!("a barrier's message to it could not be sent: {cause}");
            self.ban(rank, Error::Unreachable { rank, attempts });
        }
        waiting
    }

    /// Drops a peer at the user's request. What it has sent so far can still be received.
    pub(crate) fn disconnect(&mut self, rank: Rank) -> crate::Result<()> {
        self.state.peers.check(rank)?;
        if matches!(self.state.phase, Phase::Closed(_)) {
            return Err(Error::Closed);
        }
        self.drain_transports();
        self.expel(rank, "this rank disconnected it");
        self.tidy();
        Ok(())
    }

    /// Drops a peer that has done nothing wrong, so that nothing here waits for it any more.
    pub(super) fn expel(&mut self, rank: Rank, why: &'static str) {
        let cause = btl::Error::new(btl::ErrorKind::Lost, why);
        self.ban(rank, Error::PeerFailed { rank, transport: "pml", cause });
    }

    /// Drops a peer that has broken the protocol, or whose messages cannot be kept.
    #[cold]
    pub(super) fn cut_off(&mut self, rank: Rank, link: LinkId, cause: btl::Error) {
        self.ban(rank, Error::PeerFailed { rank, transport: self.transports.name(link), cause });
    }

    fn ban(&mut self, rank: Rank, error: Error) {
        self.state.peers.meet(rank).banned = true;
        self.lose(rank, error);
    }

    pub(super) fn lose(&mut self, rank: Rank, error: Error) {
        let is_me = rank == self.state.peers.me;
        let peer = self.state.peers.meet(rank);
        if peer.gone().is_some() {
            return;
        }
        tracing::debug!(rank = rank.0, %error, "peer gone");
        (peer.route, peer.direct, peer.watched) = (Route::Gone(error.clone()), 0, false);
        (peer.queue, peer.streams, peer.candidates, peer.ending) = Default::default();
        for link in std::mem::take(&mut peer.links) {
            peer.ended.push(link.id);
            self.transports.count_link(link.id, -1);
            if let Some(transport) = self.transports.btl(link.id) {
                transport.disconnect(link.id.peer);
            }
        }
        if is_me {
            self.transports.loopback.disconnect();
        }
        let failed = matches!(error, Error::PeerFailed { .. });
        if failed && peer.sent_to {
            self.state.undelivered.get_or_insert_with(|| error.clone());
        }
        self.state.peers.gone += u32::from(!is_me && !peer.leaving);
        self.state.counters.failed_peers += u64::from(failed);

        self.state.break_inflow(rank, error.clone());
        self.fail_operations_with(rank, &error);

        // The awaited message may have been this peer's to send, so wildcards hear of it, once.
        if failed {
            self.state.tell_wildcards(error);
        } else if self.state.is_alone() {
            self.state.fail_wildcards(&Error::NoPeers);
        }
    }
}
