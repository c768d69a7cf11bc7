//! The receiver's budget for the payload of unexpected messages.
//!
//! Half of it is split between the other ranks as *credit*, which a sender spends without asking.
//! The rest is a *pool* that is lent to the senders that use more:
//!
//! - Once half of a sender's credit is tied up here, its messages are charged to the pool, and its
//!   credit goes back at once.
//! - A sender without credit offers its message instead. If no receive matches that, it is fetched
//!   into the pool, which completes the send.
//!
//! A loan ends when its message is received, so an idle rank holds none of the pool.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kept::{Content, Fetched};
use super::op::{Op, Owner, Stage};
use super::outbox::Out;
use super::wire::{OVERHEAD, violation};
use super::{Engine, State};
use crate::buffer::Buf;
use crate::matching::Entry;
use crate::settings::Settings;
use crate::{Deadline, Rank};

/// In a larger job each rank has the credit that it would have among this many senders.
const MOST_SHARES: usize = 4096;

/// One of several senders may borrow this many times what it leaves for the others.
const GREED: usize = 3;

/// How long a send waits for the budget before the user is told.
const LONG_STALL: Duration = Duration::from_secs(10);

/// The credit that each other rank starts with.
pub(crate) fn allowance(settings: &Settings, size: u32) -> usize {
    settings.unexpected_limit.0 / 2 / (size as usize - 1).clamp(1, MOST_SHARES)
}

#[derive(Debug)]
pub(super) struct Pool {
    capacity: usize,
    lent: usize,
    is_shared: bool,
    /// The offers to fetch when there is room, by sender and arrival.
    waiting: BTreeMap<(Rank, u64), Entry>,
    /// Whether there has been more room, or another such offer, since they were last tried.
    changed: bool,
}

impl Pool {
    pub(super) fn new(settings: &Settings, size: u32) -> Self {
        let (capacity, waiting) = (settings.unexpected_limit.0.div_ceil(2), BTreeMap::new());
        Self { capacity, lent: 0, is_shared: size > 2, waiting, changed: false }
    }

    /// Whether a sender that has `borrowed` so much may have `cost` more.
    fn has_room(&self, borrowed: usize, cost: usize) -> bool {
        let left = self.capacity.checked_sub(self.lent.saturating_add(cost));
        left.is_some_and(|left| !self.is_shared || borrowed + cost <= left.saturating_mul(GREED))
    }

    pub(super) fn lend(&mut self, borrowed: &mut usize, cost: usize) {
        self.lent += cost;
        *borrowed += cost;
    }

    /// Has an offer fetched as soon as there is room.
    pub(super) fn enlist(&mut self, rank: Rank, arrival: u64, entry: Entry) {
        self.waiting.insert((rank, arrival), entry);
        self.changed = true;
    }

    pub(super) fn delist(&mut self, rank: Rank, arrival: u64) {
        self.waiting.remove(&(rank, arrival));
    }

    /// The oldest waiting offer of the first sender from `rank` on.
    fn next_waiting(&self, rank: Rank) -> Option<(Rank, Entry)> {
        self.waiting.range((rank, 0)..).next().map(|(&(rank, _), &entry)| (rank, entry))
    }
}

impl State {
    /// Accounts for waiting payload that `rank` has spent its credit on.
    pub(super) fn charge(&mut self, rank: Rank, cost: usize) -> btl::Result<()> {
        let peer = self.peers.meet(rank);
        let held = peer.held.checked_add(cost).filter(|&held| held <= peer.allowance);
        let held = held.ok_or_else(|| violation("more than its credit"))?;
        if held > peer.allowance / 2 && self.pool.has_room(peer.borrowed, cost) {
            self.pool.lend(&mut peer.borrowed, cost);
            self.repay(rank, cost);
        } else {
            peer.held = held;
        }
        self.note_peak(rank);
        Ok(())
    }

    fn note_peak(&mut self, rank: Rank) {
        let (peer, most) = (&self.peers[rank], &mut self.counters.most_unexpected_bytes);
        *most = ((peer.held + peer.borrowed) as u64).max(*most);
    }

    /// Accounts for payload from `rank` that no longer waits. The pool is repaid first.
    pub(super) fn discharge(&mut self, rank: Rank, cost: usize) {
        let peer = &mut self.peers[rank];
        let loan = cost.min(peer.borrowed);
        peer.borrowed -= loan;
        self.pool.lent -= loan;
        self.pool.changed |= loan > 0;
        peer.held -= cost - loan;
        self.repay(rank, cost - loan);
    }

    /// Returns credit, a quarter of the allowance at a time.
    #[inline]
    pub(super) fn repay(&mut self, rank: Rank, cost: usize) {
        let Some(peer) = self.peers.get_mut(rank) else { return };
        peer.owed = peer.owed.saturating_add(cost);
        if peer.owed > peer.allowance / 4 && self.phase.is_open() {
            let owed = std::mem::take(&mut peer.owed);
            self.enqueue(rank, Out::Credit(owed as u64));
        }
    }
}

/// The receiver's side of a send that has no credit.
impl Engine {
    /// Fetches the waiting offers that now have room, and says whether there were any.
    pub(super) fn fetch_waiting(&mut self) -> bool {
        if !std::mem::take(&mut self.state.pool.changed) || !self.state.phase.is_open() {
            return false;
        }
        let (mut from, mut fetched) = (Rank(0), false);
        while let Some((rank, entry)) = self.state.pool.next_waiting(from) {
            match self.fetch(entry) {
                true => fetched = true,
                false => from = Rank(rank.0 + 1),
            }
        }
        fetched
    }

    /// Starts copying an offered message into the pool, and says whether there was room.
    pub(super) fn fetch(&mut self, entry: Entry) -> bool {
        let state = &mut self.state;
        let (key, kept) = state.unexpected.get(entry);
        let (rank, len, charged) = (Rank(key.rank), kept.len(), kept.cost());
        let offer = kept.offer().expect("only offers are fetched");
        let cost = len.saturating_add(OVERHEAD);
        let peer = &mut state.peers[rank];
        let from_pool = state.pool.has_room(peer.borrowed, cost);
        // Credit that is due to the sender, and has not been returned, serves as well.
        if !from_pool && peer.owed < cost {
            return false;
        }
        let Ok(copy) = bytemuck::try_zeroed_vec(len) else { return false };
        let Ok(id) = state.ops.insert(Buf::EMPTY, key, Stage::Filling) else { return false };
        match from_pool {
            true => state.pool.lend(&mut peer.borrowed, cost),
            false => (peer.owed, peer.held) = (peer.owed - cost, peer.held + cost),
        }
        state.forget_offer(entry);
        state.discharge(rank, charged);
        state.note_peak(rank);
        state.counters.early_fetches += 1;

        // A receive with no buffer and no request, whose private copy becomes the message.
        let op = &mut state.ops[id];
        (op.len, op.extra().copy) = (len, Some(copy));
        state.set_owner(id, Owner::Parked(Box::new(())));
        state.set_fetched(entry, Fetched { len, cost, content: Content::Arriving(id) });
        self.accept(id, offer, &[]);
        true
    }

    /// Fetches the buffered sends of a rank that is closing, which otherwise would wait for them.
    pub(super) fn fetch_buffered(&mut self, rank: Rank) {
        let State { unexpected, pool, .. } = &mut self.state;
        for entry in unexpected.entries() {
            let (key, kept) = unexpected.get(entry);
            if key.rank == rank.0 && kept.offer().is_some_and(|offer| offer.buffered) {
                pool.enlist(rank, unexpected.arrival(entry), entry);
            }
        }
        self.fetch_waiting();
    }
}

/// When to tell the user that a send waits for its receiver's budget.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StallWarning {
    NoStall,
    Due(Deadline),
    Given,
}

impl StallWarning {
    pub(super) fn due(self) -> Deadline {
        if let Self::Due(time) = self { time } else { Deadline::Never }
    }

    /// Notes that the send `op` has found no credit.
    pub(super) fn watch(&mut self, op: &mut Op) {
        let due = LONG_STALL.into();
        op.extra().stalled = Some(due);
        if *self == Self::NoStall {
            *self = Self::Due(due);
        }
    }
}

impl Engine {
    pub(super) fn warn_if_stalled(&mut self) {
        if !self.stall_warning.due().has_passed() {
            return;
        }
        let waiting = self.state.ops.iter().filter(|op| op.stage == Stage::Offered);
        let stalls = waiting.filter_map(|op| Some((op.extra.as_ref()?.stalled?, op.key.rank)));
        self.stall_warning = match stalls.min_by_key(|(due, _)| due.left()) {
            None => StallWarning::NoStall,
            Some((due, _)) if !due.has_passed() => StallWarning::Due(due),
            Some((_, rank)) => {
                self.warn(format_args!(
                    "a send has waited {LONG_STALL:?} for rank {rank}, which has no room left for \
                     messages that it has not received; post the receives earlier, or raise \
                     TAGWIRE_UNEXPECTED_LIMIT"
                ));
                StallWarning::Given
            }
        };
    }
}
