//! A rank that has been restarted, and connects again under its old number.
//!
//! Its messages must be taken in: on shared memory it may have sent them and closed before this
//! rank knew of it, so that nothing could tell it otherwise.

use super::Engine;
use super::kept::{Content, Fetched};
use super::transports::LinkId;
use crate::{Error, Rank};

impl Engine {
    /// Whether a connection that has just come up starts a new life of `rank`.
    pub(super) fn is_restart(&self, rank: Rank, link: LinkId) -> bool {
        let Some(peer) = self.state.peers.get(rank) else { return false };
        // No endpoint can make a connection twice. One over a transport that the rank has used may
        // be a late rail of its old life, though, and a rank that was cut off may try any.
        let family = self.transports.family(link);
        let is_new_family = peer.ended.iter().all(|&old| self.transports.family(old) != family);
        peer.ended.contains(&link) || (peer.gone().is_some() && !peer.banned && is_new_family)
    }

    /// Ends all that depended on the old life of `rank`, and forgets it.
    pub(super) fn begin_new_life(&mut self, rank: Rank) {
        tracing::debug!(rank = rank.0, "peer restarted");
        let peer = &mut self.state.peers[rank];
        let ending = peer.ending.take().filter(|_| !peer.said_goodbye);
        self.lose(rank, ending.unwrap_or(Error::PeerClosed { rank }));

        // The new life would take a reply to one of the old one's offers for a broken protocol.
        let state = &mut self.state;
        let error = state.peers[rank].gone().expect("it has just been lost").clone();
        let waiting = state.unexpected.entries().chain(state.claimed.iter().copied());
        let is_old_offer = |&entry: &_| {
            let (key, kept) = state.unexpected.get(entry);
            key.rank == rank.0 && kept.offer().is_some()
        };
        for entry in waiting.filter(is_old_offer).collect::<Vec<_>>() {
            state.forget_offer(entry);
            let (kept, content) = (state.unexpected.get(entry).1, Content::Failed(error.clone()));
            state.set_fetched(entry, Fetched { len: kept.len(), cost: kept.cost(), content });
        }

        // It starts with its whole credit, whatever the old life has left here.
        let peer = &mut state.peers[rank];
        state.pool.lend(&mut peer.borrowed, peer.held);
        peer.start_over();
        state.peers.gone -= 1;
    }
}
