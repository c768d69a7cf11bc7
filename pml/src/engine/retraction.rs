//! Taking back a send that no receive has matched.

use std::collections::HashMap;

use super::op::{Id, Op, Stage};
use super::ticket::Ticket;
use super::transfer::Ending;
use super::wire::{self, Fin};
use super::{Engine, State};
use crate::error::OutOfMemory;
use crate::matching::Entry;
use crate::{Error, Rank};

/// Finds a waiting offer by its send. An offer is entered only when a retraction has to look for
/// one, so that programs that retract nothing pay nothing.
#[derive(Debug, Default)]
pub(super) struct OfferIndex {
    entries: HashMap<(Rank, Id), Entry>,
    /// The offers that arrived up to this one have been entered.
    newest: u64,
}

impl Engine {
    /// Takes back a send that nothing has matched. The receiver must agree to that once the offer
    /// has left, and a message that has started to leave unasked goes on.
    pub(crate) fn retract(&mut self, ticket: Ticket) {
        let Some(id) = ticket.id() else { return };
        let Some(&mut Op { stage, key, .. }) = self.state.ops.live(id) else { return };
        match stage {
            Stage::Queued | Stage::Offering => {
                self.withdraw(id, Ending::Released);
                self.state.fail(id, Error::Cancelled);
            }
            Stage::Offered => self.state.reply(Rank(key.rank), wire::RETRACT, id),
            _ => {}
        }
        self.tidy();
    }
}

impl State {
    /// Gives an offer back to its sender, unless something has matched it.
    pub(super) fn on_retract(&mut self, rank: Rank, send: Id) {
        if self.index_offers().is_err() {
            return self.starve(rank);
        }
        if let Some(&entry) = self.offers.entries.get(&(rank, send))
            && !self.claimed.contains(&entry)
        {
            self.unexpected.unlink(entry);
            self.discard(entry, Fin::RETRACTED);
        }
    }

    fn index_offers(&mut self) -> Result<(), OutOfMemory> {
        let OfferIndex { entries, newest } = &mut self.offers;
        for entry in self.unexpected.arrived_after(*newest) {
            let (key, kept) = self.unexpected.get(entry);
            if let Some(offer) = kept.offer() {
                entries.try_reserve(1)?;
                entries.insert((Rank(key.rank), offer.send), entry);
            }
        }
        *newest = self.arrivals;
        Ok(())
    }

    /// Removes `entry` from every list of offers, before it stops being one.
    pub(super) fn forget_offer(&mut self, entry: Entry) {
        let (key, kept) = self.unexpected.get(entry);
        let Some(offer) = kept.offer() else { return };
        self.pool.delist(Rank(key.rank), self.unexpected.arrival(entry));
        if !self.offers.entries.is_empty() {
            self.offers.entries.remove(&(Rank(key.rank), offer.send));
        }
    }
}
