//! Zero-copy transfers: exposing a buffer on every rail, using a peer's grants, and getting the
//! buffer back.

use btl::{Access, Completion, Declined, Exposure, Limits, Note, Outcome, Peer, Token};

use super::Engine;
use super::op::Id;
use super::transports::{LinkId, Transports};
use super::wire::{Family, Grant, Pull};
use crate::Rank;

/// Grants stop here, so that the longest head and note and one more grant fit any transport.
const GRANTS: usize =
    Limits::MIN_MESSAGE - size_of::<Pull>() - size_of::<Grant>() - 2 * Note::CAPACITY;

/// A transfer is split between rails only at multiples of this.
const STRIPE: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Exposed {
    link: LinkId,
    exposure: Exposure,
    /// Fixed by the first attempt to withdraw.
    ending: Option<Ending>,
}

/// An [`Outcome`] that can be kept.
#[derive(Debug, Clone)]
pub(super) enum Ending {
    Released,
    Refused(Vec<u8>),
    Abandoned,
}

impl Transports {
    /// The family of a provider, and our number with it.
    fn provider(&self, link: LinkId, me: Rank) -> Option<(Family, Peer)> {
        match self.slot(link) {
            Some(slot) => Some((slot.family, slot.me)),
            None if link.is_memory() => {
                Some((Family::named(self.memory_rma.as_ref()?.family()), Peer(me.0)))
            }
            None => None,
        }
    }
}

impl Engine {
    /// Exposes the first `len` bytes of an operation's buffer to its peer, and returns the grants.
    pub(super) fn expose(&mut self, id: Id, len: usize, access: Access) -> Vec<u8> {
        let state = &mut self.state;
        if state.prepare_to_settle().is_err() {
            return Vec::new();
        }
        let (op, me) = (&mut state.ops[id], state.peers.me);
        let (rank, mut grants) = (Rank(op.key.rank), Vec::new());
        let Some(region) = op.region(state.memory.as_ref(), len).filter(|_| rank != me) else {
            return grants;
        };
        let by_memory = region.memory.map(|_| LinkId::memory(rank));
        let mut chosen = None;
        for link in by_memory.into_iter().chain(state.peers[rank].links_up().map(|(link, _)| link))
        {
            let Some((family, owner)) = self.transports.provider(link, me) else { continue };
            if chosen.is_some_and(|chosen| chosen != family || !self.settings.stripe) {
                continue;
            }
            let Some(rma) = self.transports.rma(link) else { continue };
            // SAFETY: the buffer is valid for this access until the operation is over, and that
            // waits until `exposed` is empty.
            if let Ok((exposure, key)) = unsafe { rma.expose(link.peer, region, access) } {
                op.extra().exposed.push(Exposed { link, exposure, ending: None });
                Grant::write(&mut grants, family, owner, link.peer, &key);
                chosen = Some(family);
                if link.is_memory() || grants.len() > GRANTS {
                    break;
                }
            }
        }
        grants
    }

    /// Moves the first `len` bytes of an operation's buffer by the peer's `grants`, split between
    /// them by speed. Whatever happens, it ends in [`after_transfers`](Self::after_transfers).
    pub(super) fn start_transfers(&mut self, id: Id, grants: &[u8], len: usize, access: Access) {
        let state = &mut self.state;
        let grants = if state.prepare_to_settle().is_ok() { grants } else { &[] };
        let (op, me) = (&mut state.ops[id], state.peers.me);
        let rank = Rank(op.key.rank);
        let path = |(grant, key): (Grant, _)| {
            let links = state.peers[rank].links_up().map(|(link, limits)| (link, limits.speed));
            let (link, speed) = links.chain([(LinkId::memory(rank), 0)]).find(|&(link, _)| {
                let provider = self.transports.provider(link, me);
                link.peer.0 == grant.owner && provider == Some((grant.family, Peer(grant.user)))
            })?;
            Some((link, key, u128::from(speed.max(1))))
        };
        let paths: Vec<(LinkId, &[u8], u128)> = Grant::read(grants).filter_map(path).collect();
        let total: u128 = paths.iter().map(|&(_, _, speed)| speed).sum();

        let region = op.region(state.memory.as_ref(), len);
        let (extra, token) = (op.extra(), Token(bytemuck::cast(id)));
        let (mut start, mut sum) = (0, 0);
        for (link, key, speed) in paths {
            sum += speed;
            let end = ((len as u128 * sum / total) as usize).next_multiple_of(STRIPE).min(len);
            if end == start {
                continue;
            }
            let part = region.and_then(|region| region.part(start, end - start));
            let (Some(part), Some(rma)) = (part, self.transports.rma(link)) else { break };
            // SAFETY: the buffer is valid for this access until the operation is over, and that
            // waits until `pending` is zero.
            let started = unsafe {
                match access {
                    Access::Get => rma.get(link.peer, key, start as u64, part, token),
                    Access::Put => rma.put(link.peer, key, start as u64, part, token),
                }
            };
            if let Err(refusal) = started {
                extra.refusal = Some(refusal);
                break;
            }
            tracing::trace!(rank = rank.0, ?access, start, end, "transfer");
            extra.pending += 1;
            state.transfers += 1;
            state.memory_transfers += usize::from(link.is_memory());
            state.chores = true;
            start = end;
        }
        if start < len {
            extra.refusal.get_or_insert_with(Declined::default);
        }
        if extra.pending == 0 {
            self.after_transfers(id);
        }
    }

    pub(super) fn collect_transfers(&mut self) {
        let slots =
            (0..self.transports.slots.len() as u32).map(|slot| LinkId { slot, peer: Peer(0) });
        for link in slots.chain([LinkId::memory(Rank(0))]) {
            while self.state.transfers > 0
                && let Some(rma) = self.transports.rma(link)
                && let Some(Completion { token, result, .. }) = rma.completed()
            {
                let (state, id) = (&mut self.state, bytemuck::cast(token.0));
                state.transfers -= 1;
                state.memory_transfers -= usize::from(link.is_memory());
                state.stirred = true;
                let extra = state.ops[id].extra();
                extra.pending -= 1;
                extra.refusal = extra.refusal.take().or(result.err());
                if extra.pending == 0 {
                    self.after_transfers(id);
                }
            }
        }
        self.state.polling |= self.state.memory_transfers > 0;
    }

    /// Withdraws those of an operation's exposures that can be now.
    pub(super) fn withdraw(&mut self, id: Id, ending: Ending) {
        let Some(extra) = &mut self.state.ops[id].extra else { return };
        // A note is for the one provider that made the key.
        let ending = match ending {
            Ending::Refused(_) if extra.exposed.len() > 1 => Ending::Released,
            ending => ending,
        };
        extra.exposed.retain_mut(|exposed| {
            let outcome = match exposed.ending.get_or_insert_with(|| ending.clone()) {
                Ending::Released => Outcome::Released,
                Ending::Refused(note) => Outcome::Refused(note),
                Ending::Abandoned => Outcome::Abandoned,
            };
            let rma = self.transports.rma(exposed.link);
            let pending =
                rma.is_none_or(|rma| rma.withdraw(exposed.exposure, outcome).is_pending());
            self.state.polling |= pending && exposed.link.is_memory();
            pending
        });
    }

    /// Completes the finished operations whose buffers have become free.
    pub(super) fn settle(&mut self) {
        let mut at = 0;
        while let Some(&id) = self.state.settling.get(at) {
            self.withdraw(id, Ending::Released);
            let extra = self.state.ops[id].extra();
            if extra.pending == 0 && extra.exposed.is_empty() {
                self.state.settling.swap_remove(at);
                self.state.conclude(id);
            } else {
                at += 1;
            }
        }
    }
}
