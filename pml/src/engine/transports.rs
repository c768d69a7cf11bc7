//! The worker's transports, and dispatch to them.

use btl::{Btl, Kind, Peer, Rma, SendError};

use super::loopback::Loopback;
use super::wire::Family;
use crate::Rank;
use crate::compose::Transport;

/// One connection: our transport, and the peer's endpoint on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct LinkId {
    pub(super) slot: u32,
    pub(super) peer: Peer,
}

impl LinkId {
    pub(super) const LOOPBACK: Self = Self { slot: u32::MAX, peer: Peer(0) };
    const MEMORY: u32 = u32::MAX - 1;

    /// Stands for the provider that reaches `rank`'s foreign memory without a transport.
    pub(super) fn memory(rank: Rank) -> Self {
        Self { slot: Self::MEMORY, peer: Peer(rank.0) }
    }

    pub(super) fn is_memory(self) -> bool {
        self.slot == Self::MEMORY
    }
}

pub(super) struct Slot {
    /// Connections up or being made. A transport without any is polled only now and then.
    pub(super) links: u32,
    pub(super) transport: Transport,
    pub(super) me: Peer,
    pub(super) family: Family,
}

#[derive(Default)]
pub(super) struct Transports {
    /// The most preferred first.
    pub(super) slots: Vec<Slot>,
    /// The sum of their `links`.
    pub(super) links: u32,
    pub(super) loopback: Loopback,
    pub(super) memory_rma: Option<Box<dyn Rma>>,
}

impl Transports {
    pub(super) fn new(open: Vec<(Peer, Transport)>, memory_rma: Option<Box<dyn Rma>>) -> Self {
        let slot = |(me, transport): (Peer, Transport)| {
            let family = Family::named(transport.get().family());
            Slot { links: 0, transport, me, family }
        };
        Self { slots: open.into_iter().map(slot).collect(), memory_rma, ..Self::default() }
    }

    /// `None` for the loopback.
    pub(super) fn slot(&self, link: LinkId) -> Option<&Slot> {
        self.slots.get(link.slot as usize)
    }

    /// `None` for the loopback.
    pub(super) fn btl(&mut self, link: LinkId) -> Option<&mut dyn Btl> {
        Some(self.slots.get_mut(link.slot as usize)?.transport.get_mut())
    }

    pub(super) fn family(&self, link: LinkId) -> Option<Family> {
        self.slot(link).map(|slot| slot.family)
    }

    pub(super) fn name(&self, link: LinkId) -> &'static str {
        self.slot(link).map_or("self", |slot| slot.transport.get().family())
    }

    pub(super) fn rma(&mut self, link: LinkId) -> Option<&mut dyn Rma> {
        if link.is_memory() { Some(self.memory_rma.as_deref_mut()?) } else { self.btl(link)?.rma() }
    }

    pub(super) fn count_link(&mut self, link: LinkId, change: i32) {
        if let Some(slot) = self.slots.get_mut(link.slot as usize) {
            slot.links = slot.links.wrapping_add_signed(change);
            self.links = self.links.wrapping_add_signed(change);
        }
    }

    #[inline(always)]
    pub(super) fn send(
        &mut self,
        link: LinkId,
        kind: Kind,
        head: &[u8],
        body: &[u8],
    ) -> Result<(), SendError> {
        match self.slots.get_mut(link.slot as usize).map(|slot| &mut slot.transport) {
            Some(Transport::Inlined(transport)) => transport.send(link.peer, kind, head, body),
            Some(Transport::Boxed(transport)) => transport.send(link.peer, kind, head, body),
            None => self.loopback.send(kind, head, body),
        }
    }

    /// Sends if that takes no call, and says whether it did.
    #[inline(always)]
    pub(super) fn try_send(&mut self, link: LinkId, kind: Kind, head: &[u8], body: &[u8]) -> bool {
        match self.slots.get_mut(link.slot as usize).map(|slot| &mut slot.transport) {
            Some(Transport::Inlined(transport)) => transport.try_send(link.peer, kind, head, body),
            _ => false,
        }
    }

    pub(super) fn send_with(
        &mut self,
        link: LinkId,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        match self.btl(link) {
            Some(transport) => transport.send_with(link.peer, kind, len, fill),
            None => self.loopback.send_with(kind, len, fill),
        }
    }
}
