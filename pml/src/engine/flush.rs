//! Finding out that the messages sent so far have reached their receivers' matching queues.
//!
//! A `FLUSH` follows them down each peer's one ordered connection, and the peer answers it.

use super::outbox::Out;
use super::wire::{FLUSH, FLUSHED};
use super::{Engine, State};
use crate::{Error, Rank, Result};

/// The peers that a flush still waits for, each with the number of answers that it must have given.
pub(crate) struct Flush(Vec<(Rank, u64)>);

impl Engine {
    pub(crate) fn begin_flush(&mut self) -> Result<Flush> {
        let state = &mut self.state;
        if !state.phase.is_open() {
            return Err(Error::Closed);
        }
        let sent_to = state.peers.iter().filter(|(_, peer)| peer.sent_to);
        let awaited: Vec<_> = sent_to.map(|(rank, peer)| (rank, peer.flushes_sent + 1)).collect();
        for &(rank, count) in &awaited {
            state.peers[rank].flushes_sent = count;
            state.enqueue(rank, Out::Reply(FLUSH, Vec::new()));
        }
        self.tidy();
        Ok(Flush(awaited))
    }

    /// How the flush went, once every peer has answered or ended.
    pub(crate) fn flushed(&self, Flush(awaited): &mut Flush) -> Option<Result<()>> {
        if !self.state.phase.is_open() {
            return Some(Err(Error::Closed));
        }
        while let Some(&(rank, count)) = awaited.last() {
            let peer = &self.state.peers[rank];
            if peer.flushes_answered < count && peer.gone().is_none() {
                return None;
            }
            awaited.pop();
        }
        Some(Ok(()))
    }
}

impl State {
    pub(super) fn on_flush(&mut self, rank: Rank) {
        self.enqueue(rank, Out::Reply(FLUSHED, Vec::new()));
    }

    pub(super) fn on_flushed(&mut self, rank: Rank) {
        self.peers[rank].flushes_answered += 1;
    }
}
