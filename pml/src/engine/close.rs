//! Leaving the job.

use std::mem;
use std::time::Duration;

use rustix::process::getpid;

use super::kept::Offered;
use super::op::{Extra, Heir, Op, Stage};
use super::outbox::Out;
use super::peer::{Peer, Route};
use super::route::Directory;
use super::transports::Transports;
use super::wire::{FIN, Fin, LEAVING};
use super::{Engine, State};
use crate::matching::{Key, Posted};
use crate::{Error, Rank, Result};

/// The "few calls" in which a transport that is seldom polled must report a peer's death.
const LAST_POLLS: usize = 8;

/// How long a destructor waits for a peer without any operation ending, before it gives up.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) enum Phase {
    Open,
    /// The operations from this slot on are being seen through.
    Finishing(u32),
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

/// A notice of leaving is not worth waiting for: the transport's goodbye says as much.
fn is_owed_packets(peer: &Peer) -> bool {
    peer.queue.iter().any(|out| !matches!(out, Out::Reply(LEAVING, _)))
}

impl Op {
    /// Whether it is a send that no receive is known to have matched.
    fn is_unmatched_send(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Continuing | Stage::Offering | Stage::Offered)
    }
}

impl State {
    /// Whether a dropped worker's close is held up by operations that it may give up: receives,
    /// and sends that were neither matched nor reported complete.
    fn awaits_only_abandoned(&self) -> bool {
        let is_promised = |op: &Op| match op.stage {
            Stage::Putting | Stage::Streaming => true,
            _ => op.is_active() && op.extra.as_ref().is_some_and(|extra| extra.buffered),
        };
        matches!(self.phase, Phase::Finishing(_))
            && self.ops.iter().any(Op::is_active)
            && !self.ops.iter().any(is_promised)
    }

    fn describe_unreceived(&self) -> Option<String> {
        let mut sends = self.ops.iter().filter(|op| op.is_unmatched_send());
        let Op { key: Key { rank, tag, .. }, len, .. } = sends.next()?;
        let more = match sends.count() {
            0 => String::new(),
            count => format!(", and {count} more"),
        };
        Some(format!(
            "a send of {len} bytes with tag {tag} that rank {rank} had not received{more}"
        ))
    }

    /// Tells `rank` to expect no further message, if the close is being held up. A rank that waits
    /// for one may be what holds it up, by never getting to the receive that a send here needs.
    pub(super) fn give_notice(&mut self, rank: Rank) {
        if matches!(self.phase, Phase::Finishing(_)) {
            self.enqueue(rank, Out::Reply(LEAVING, Vec::new()));
        }
    }
}

impl Engine {
    /// Stops taking operations. Messages that nothing has received are turned down, so that two
    /// ranks that close with offers to each other do not wait for ever.
    pub(crate) fn begin_close(&mut self) {
        if self.is_inherited() {
            return self.shut_down();
        }
        let state = &mut self.state;
        if !state.phase.is_open() {
            return;
        }
        state.phase = Phase::Finishing(0);
        for peer in state.peers.iter_mut() {
            (peer.direct, peer.watched) = (0, false);
            peer.queue.retain(|out| !matches!(out, Out::Credit(_)));
        }
        let (mut from, is_posted) =
            (0, |op: &Op| matches!(op.stage, Stage::Posted | Stage::PostedAny));
        while let Some(id) = state.ops.next(&mut from, is_posted) {
            state.fail(id, Error::Closed);
        }
        let oldest = |state: &State| state.unexpected.entries().next();
        while let Some(entry) = oldest(state) {
            state.unexpected.unlink(entry);
            state.discard(entry, Fin::CLOSING);
        }
        // These entries are their messages' to free, but no longer stand for anything.
        for entry in mem::take(&mut state.claimed) {
            let rank = Rank(state.unexpected.get(entry).0.rank);
            state.forget_offer(entry);
            let kept = mem::take(state.unexpected.payload_mut(entry));
            if let Some(Offered { send, .. }) = kept.offer() {
                state.reply(rank, FIN, Fin { send, verdict: Fin::CLOSING });
            }
        }
        // Nor does anything want the messages that are being fetched for later receives.
        let (mut from, is_unwanted) = (0, |op: &Op| {
            let has_heir = |extra: &Extra| matches!(extra.heir, Some(Heir::Entry(_)));
            op.stage == Stage::Pulling
                && op.extra.as_deref().is_some_and(|it| has_heir(it) && it.exposed.is_empty())
        });
        while let Some(id) = state.ops.next(&mut from, is_unwanted) {
            state.fail(id, Error::Closed);
        }
        self.chores();

        // Ranks that connect later are told then.
        let peers = &self.state.peers;
        let linked = peers
            .iter()
            .filter(|(rank, peer)| *rank != peers.me && peer.links_up().next().is_some());
        for rank in linked.map(|(rank, _)| rank).collect::<Vec<_>>() {
            self.state.give_notice(rank);
        }
        self.tidy();
    }

    pub(super) fn advance_close(&mut self) {
        let state = &mut self.state;
        if let Phase::Finishing(from) = &mut state.phase {
            let awaited = state.ops.next(from, |op| op.stage != Stage::Done);
            *from = awaited.map_or(state.ops.high_water() as u32, |id| id.index);
            if awaited.is_none() && !state.peers.iter().any(|(_, peer)| is_owed_packets(peer)) {
                self.begin_parting();
            }
        }
        if !matches!(self.state.phase, Phase::Parting) {
            return;
        }
        let mut pending = !self.state.endings.is_empty();
        for slot in &mut self.transports.slots {
            pending |= slot.transport.get_mut().close().is_pending();
        }
        if !pending {
            self.end_close();
        }
    }

    /// Stops waiting for operations. Those that are left end when the transports are dropped.
    fn begin_parting(&mut self) {
        self.state.peers.iter_mut().for_each(|peer| peer.queue.clear());
        (self.state.phase, self.state.chores) = (Phase::Parting, true);
        self.hear_of_deaths();
    }

    fn end_close(&mut self) {
        if self.settings.report {
            self.report();
        }
        let delivered = self.state.undelivered.take().map_or(Ok(()), Err);
        self.shut_down();
        let left = match mem::replace(&mut self.directory, Directory::None) {
            Directory::Launcher(client) => client.finalize().map_err(Error::setup),
            _ => Ok(()),
        };
        self.state.phase = Phase::Closed(delivered.and(left));
    }

    /// Ends a close whose deadline has passed, without waiting for anyone.
    pub(crate) fn close_now(&mut self) -> Result<()> {
        if let Some(outcome) = self.closed() {
            return outcome;
        }
        self.state.undelivered = Some(Error::TimedOut);
        if matches!(self.state.phase, Phase::Finishing(_)) {
            self.give_up();
        }
        // Peers that held nothing up still get a goodbye.
        self.advance_close();
        if self.closed().is_none() {
            self.end_close();
        }
        Err(Error::TimedOut)
    }

    /// Stops waiting for the operations that are left. A peer that holds an offer gets an error
    /// when it receives that. One that has yet to hear of a message is cut off, as nothing else
    /// could tell it.
    fn give_up(&mut self) {
        let unaware = self.state.peers.iter().filter(|(_, peer)| is_owed_packets(peer));
        for rank in unaware.map(|(rank, _)| rank).collect::<Vec<_>>() {
            self.expel(rank, "it had no room for a message before this rank closed");
        }
        self.begin_parting();
    }

    /// Closes a worker that is being dropped, perhaps on the way to reporting an error. It waits
    /// for all that was reported complete, but not for long for what nobody may ever receive.
    pub(super) fn close_on_drop(&mut self) {
        if !self.state.phase.is_open() || self.is_inherited() {
            return;
        }
        self.begin_close();
        let mut unreceived = None;
        while self.closed().is_none() {
            let seen = self.completions();
            let moved =
                |engine: &mut Self| engine.closed().is_some() || engine.completions() > seen;
            let stuck = self.block(GRACE.into(), |engine| moved(engine).then_some(())).is_none();
            if stuck && self.state.awaits_only_abandoned() {
                unreceived = self.state.describe_unreceived();
                self.give_up();
            }
        }
        match (unreceived, &self.state.unseen_failure) {
            (Some(what), _) => self.warn(format_args!(
                "the worker was dropped, and gave up after {GRACE:?} on {what}; \
                 to deliver it, wait for its request or call `close`"
            )),
            (None, Some(error)) => self.warn(format_args!(
                "the worker was dropped, and a send that nothing waited for had failed: {error}"
            )),
            (None, None) => {}
        }
    }

    /// Short sends do not poll, so a peer that they went to may have died long ago unnoticed. A
    /// transport that has been told to close need not say so any more.
    fn hear_of_deaths(&mut self) {
        if !self.state.peers.iter().any(|(_, peer)| peer.sent_to) {
            return;
        }
        self.drain_transports();
        // After this a poll looks at everything, however recently it last did.
        for slot in self.transports.slots.iter_mut().filter(|slot| slot.links > 0) {
            let _ = slot.transport.get_mut().arm();
        }
        (0..LAST_POLLS).for_each(|_| self.drain_transports());
    }

    /// Whether this is a copy in a forked child.
    pub(super) fn is_inherited(&self) -> bool {
        getpid() != self.process
    }

    /// How the close went, once it is over.
    pub(crate) fn closed(&self) -> Option<Result<()>> {
        if let Phase::Closed(outcome) = &self.state.phase { Some(outcome.clone()) } else { None }
    }

    /// Lets go of every buffer now, whatever is in flight.
    pub(super) fn shut_down(&mut self) {
        if self.is_inherited() {
            // Connections, threads and devices are still the parent's, and none can reach a buffer
            // of this process.
            let directory = mem::replace(&mut self.directory, Directory::None);
            let (transports, state) = (mem::take(&mut self.transports), &mut self.state);
            mem::forget((
                transports,
                directory,
                state.memory.clone(),
                mem::take(&mut state.writes),
            ));
            let mut from = 0;
            while let Some(id) = state.ops.next(&mut from, |op| op.extra.is_some()) {
                mem::forget(mem::take(&mut state.ops[id].extra().reads));
            }
        }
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
        let mut from = 0;
        while let Some(id) = state.ops.next(&mut from, |op| op.stage != Stage::Done) {
            state.ops[id].set_error(Error::Closed);
            let extra = state.ops[id].extra();
            extra.reads.clear();
            (extra.copy, extra.heir) = (None, None);
            state.complete(id);
        }
    }
}
