//! Starting a send.

use std::slice;

use bytemuck::bytes_of;
use tracing::{Level, level_enabled};

use super::op::Stage;
use super::outbox::Out;
use super::peer::Route;
use super::ticket::Ticket;
use super::wire::{self, INLINE, Label, cost};
use super::{Engine, State, aside};
use crate::buffer::{Buf, Place};
use crate::envelope::Mode;
use crate::matching::Key;
use crate::{Dest, Error, Rank, Result};

/// When the caller waits for an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaited {
    /// In the same call.
    AtOnce,
    /// Through a request, perhaps after starting others, or perhaps not at all.
    Later,
    /// Never, since it is a buffered send that has been reported complete.
    Never,
}

impl Engine {
    /// Starts a send. Most short ones end here too, with no request.
    ///
    /// # Safety
    ///
    /// `buf` stays readable until the ticket's operation is over.
    #[inline(always)]
    pub(crate) unsafe fn send(&mut self, dest: Dest, buf: Buf, awaited: Awaited) -> Ticket {
        let buf = self.locate(buf);
        // SAFETY: as the caller promises.
        unsafe {
            match self.send_whole::<false>(dest, buf) {
                true => Ticket::sent(dest.key, buf.len),
                false => self.send_slowly(aside(dest), aside(buf), awaited),
            }
        }
    }

    /// Sends a few words through shared memory, and says whether it could. It calls nothing before
    /// they have left, and so saves no register.
    ///
    /// # Safety
    ///
    /// `buf` is readable.
    #[inline(always)]
    pub(crate) unsafe fn send_at_once(&mut self, dest: Dest, buf: Buf) -> bool {
        let Some(buf) = self.on_host(buf).filter(|buf| buf.len <= INLINE) else { return false };
        // SAFETY: as the caller promises.
        unsafe { self.send_whole::<true>(dest, buf) }
    }

    /// Sends a message if it fits one packet and nothing is queued for its peer.
    ///
    /// # Safety
    ///
    /// `buf` is readable.
    #[inline(always)]
    unsafe fn send_whole<const AT_ONCE: bool>(&mut self, dest: Dest, buf: Buf) -> bool {
        if let Place::Host(address) = buf.place
            && dest.mode == Mode::Standard
            && !level_enabled!(Level::DEBUG)
            && let Some(peer) = self.state.peers.get_mut(Rank(dest.key.rank))
            && buf.len < peer.direct
            && let Some(credit) = peer.credit.checked_sub(cost(buf.len))
        {
            // SAFETY: the caller promises that the bytes are readable.
            let data = unsafe { slice::from_raw_parts(address, buf.len) };
            let (link, label) = (peer.primary, Label::of(dest.key));
            let sent = match AT_ONCE {
                true => self.transports.try_send(link, wire::EAGER, bytes_of(&label), data),
                false => self.transports.send(link, wire::EAGER, bytes_of(&label), data).is_ok(),
            };
            if sent {
                peer.credit = credit;
                self.state.counters.eager_sends += 1;
                return true;
            }
        }
        false
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_slowly(&mut self, dest: Dest, buf: Buf, awaited: Awaited) -> Ticket {
        let Key { context, rank, tag } = dest.key;
        tracing::debug!(rank, context, tag, len = buf.len, mode = ?dest.mode, "send");
        // SAFETY: as the caller promises.
        unsafe { self.queue_send(dest, buf, awaited) }.unwrap_or_else(|error| {
            let ticket = self.state.refuse(error);
            if let Some(id) = ticket.id() {
                self.state.ops[id].extra().undelivered = true;
            }
            ticket
        })
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub(super) unsafe fn queue_send(
        &mut self,
        dest: Dest,
        buf: Buf,
        awaited: Awaited,
    ) -> Result<Ticket> {
        let rank = Rank(dest.key.rank);
        self.state.peers.check(rank)?;
        // Only a convertor can be this long. Tickets and headers give such lengths other meanings.
        if buf.len > isize::MAX as usize {
            return Err(Error::buffer(format!("a message has at most {} bytes", isize::MAX)));
        }
        self.state.check_buffer(buf)?;
        if rank == self.state.peers.me {
            self.transports.loopback.prepare()?;
        }
        self.catch_up();
        let peer = self.state.peers.meet(rank);
        if buf.len <= peer.limits.eager && cost(buf.len) > peer.credit {
            // A rank that only sends has not looked for returned allowance.
            self.attempt(|engine| (cost(buf.len) <= engine.state.peers[rank].credit).then_some(()));
        }
        if !self.state.phase.is_open() {
            return Err(Error::Closed);
        }
        if let Some(error) = self.state.peers[rank].gone() {
            return Err(error.clone());
        }
        if self.state.peers[rank].leaving {
            return Err(Error::PeerClosed { rank });
        }
        let stage = match dest.mode {
            Mode::Standard => Stage::Queued,
            Mode::Synchronous => Stage::Offering,
            // SAFETY: as the caller promises.
            Mode::Buffered => return unsafe { self.send_buffered(dest.key, buf) },
        };
        let peer = &mut self.state.peers[rank];
        peer.queue.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        peer.sent_to = true;
        let id = self.state.ops.insert(buf, dest.key, stage)?;
        match (stage, awaited) {
            (Stage::Queued, Awaited::Later) => self.offer_if_in_bulk(rank, id),
            (_, Awaited::Never) => self.state.ops[id].extra().buffered = true,
            _ => {}
        }
        self.state.enqueue(rank, Out::Send(id));
        self.chores();
        // A connection that needs nothing from the peer is up at the next poll, and the message
        // should not have to wait for the caller's next call.
        let connecting = |engine: &Self| matches!(engine.state.peers[rank].route, Route::Trying(_));
        if connecting(self) {
            self.attempt(|engine| (!connecting(engine)).then_some(()));
        }
        Ok(Ticket::in_flight(id))
    }
}

impl State {
    pub(super) fn on_credit(&mut self, rank: Rank, bytes: u64) -> btl::Result<()> {
        let peer = &mut self.peers[rank];
        peer.credit = peer.credit.saturating_add(wire::length(bytes)?);
        Ok(())
    }
}
