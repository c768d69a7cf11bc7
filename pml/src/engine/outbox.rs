//! Handing a peer's queued packets and pieces to its transports as they make room.

use btl::{Kind, SendError};
use bytemuck::{Pod, bytes_of};

use super::data::Piece;
use super::op::{Id, Stage};
use super::peer::Route;
use super::transports::LinkId;
use super::wire::{self, Data, First, Label, cost};
use super::{Engine, State};
use crate::Rank;
use crate::buffer::Place;

/// The most pieces of pulled messages sent to a peer before polling again.
const BURST: usize = 64;

#[derive(Debug)]
pub(super) enum Out {
    Send(Id),
    /// Apart from other replies, because steady eager traffic must not allocate.
    Credit(u64),
    Reply(Kind, Vec<u8>),
}

impl State {
    pub(super) fn enqueue(&mut self, rank: Rank, out: Out) {
        let peer = &mut self.peers[rank];
        if peer.gone().is_some() {
            return;
        }
        if peer.queue.try_reserve(1).is_err() {
            return self.starve(rank);
        }
        peer.queue.push_back(out);
        peer.direct = 0;
        self.add_to_backlog(rank);
    }

    pub(super) fn reply(&mut self, rank: Rank, kind: Kind, head: impl Pod) {
        self.enqueue(rank, Out::Reply(kind, bytes_of(&head).to_vec()));
    }

    pub(super) fn add_to_backlog(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.peers[rank].in_backlog, true) {
            self.backlog.push(rank);
        }
        self.chores = true;
    }
}

impl Engine {
    pub(super) fn pump_backlog(&mut self) {
        let mut at = 0;
        while let Some(&rank) = self.state.backlog.get(at) {
            if self.pump(rank) {
                self.state.peers[rank].in_backlog = false;
                self.state.backlog.swap_remove(at);
            } else {
                at += 1;
            }
        }
    }

    /// Sends what fits, and says whether the peer can leave the backlog.
    pub(super) fn pump(&mut self, rank: Rank) -> bool {
        self.contact(rank);
        // A route that comes up later puts the peer back.
        if !matches!(self.state.peers[rank].route, Route::Up) {
            return true;
        }
        let stirred = std::mem::take(&mut self.state.stirred);
        let outcome = self.pump_queue(rank).and_then(|()| self.pump_streams(rank));
        let peer = &mut self.state.peers[rank];
        if self.state.stirred {
            for (link, _) in peer.links_up() {
                if let Some(transport) = self.transports.btl(link) {
                    transport.flush();
                }
            }
        }
        self.state.stirred |= stirred;
        if peer.queue.is_empty() && peer.sent_to && !peer.leaving && self.state.phase.is_open() {
            peer.direct = peer.limits.eager.min(peer.limits.fragment) + 1;
        }
        match outcome {
            Ok(()) => peer.streams.is_empty(),
            Err(SendError::TooLong) => {
                let (link, kind) = (peer.primary, btl::ErrorKind::Invalid);
                self.cut_off(
                    rank,
                    link,
                    btl::Error::new(kind, "the transport broke its own limits"),
                );
                true
            }
            // A connection that has ended is about to say so.
            Err(_) => {
                self.state.counters.busy += 1;
                false
            }
        }
    }

    fn pump_queue(&mut self, rank: Rank) -> Result<(), SendError> {
        loop {
            let peer = &self.state.peers[rank];
            let link = peer.primary;
            match peer.queue.front() {
                None => return Ok(()),
                Some(&Out::Send(id)) => self.announce(rank, id)?,
                Some(Out::Credit(bytes)) => {
                    self.transports.send(link, wire::CREDIT, bytes_of(bytes), &[])?;
                }
                Some(Out::Reply(kind, packet)) => self.transports.send(link, *kind, packet, &[])?,
            }
            self.state.peers[rank].queue.pop_front();
            self.state.stirred = true;
        }
    }

    /// Sends all of a message that goes unasked, or else its offer.
    fn announce(&mut self, rank: Rank, id: Id) -> Result<(), SendError> {
        loop {
            match self.state.ops.live(id).map(|op| op.stage) {
                Some(Stage::Queued) => self.send_first(rank, id)?,
                Some(Stage::Continuing) => {
                    let peer = &self.state.peers[rank];
                    let (link, most) = (peer.primary, peer.fragment());
                    let (offset, len) = (self.state.ops[id].moved as u64, self.state.ops[id].len);
                    let head = bytes_of(&offset);
                    self.send_piece(id, Piece { link, kind: wire::MORE, head, most, end: len })?;
                }
                Some(Stage::Offering) => self.send_offer(rank, id)?,
                _ => return Ok(()),
            }
        }
    }

    /// Picks the protocol, as late as possible so that the allowance is up to date.
    fn send_first(&mut self, rank: Rank, id: Id) -> Result<(), SendError> {
        let (peer, op) = (&self.state.peers[rank], &mut self.state.ops[id]);
        // Device memory is offered at any length, so that it need not pass through the host.
        let offered = matches!(op.buf.place, Place::Foreign(_)) && rank != self.state.peers.me;
        let (len, short) = (op.len, !offered && op.len <= peer.limits.eager);
        if !short || cost(len) > peer.credit {
            if short {
                self.state.counters.allowance_stalls += 1;
                self.stall_warning.watch(op);
            }
            op.stage = Stage::Offering;
            return Ok(());
        }

        let first = First { label: Label::of(op.key), len: len as u64 };
        let (link, most) = (peer.primary, peer.fragment());
        // Only a `FIRST` can say that the data could not be produced.
        let (kind, head) = match op.buf.place {
            Place::Host(_) if len <= most => (wire::EAGER, bytes_of(&first.label)),
            _ => (wire::FIRST, bytes_of(&first)),
        };
        if self.send_piece(id, Piece { link, kind, head, most, end: len })? {
            self.state.peers[rank].credit -= cost(len);
            self.state.counters.eager_sends += 1;
            if let Some(op) = self.state.ops.live(id).filter(|op| op.stage == Stage::Queued) {
                op.stage = Stage::Continuing;
            }
        }
        Ok(())
    }

    fn pump_streams(&mut self, rank: Rank) -> Result<(), SendError> {
        // A bit for each of the peer's links that has said no.
        let mut full = 0_u64;
        for _ in 0..BURST {
            let peer = &mut self.state.peers[rank];
            let Some(&id) = peer.streams.front() else { break };
            let Some(op) = self.state.ops.live(id).filter(|op| op.stage == Stage::Streaming) else {
                peer.streams.pop_front();
                continue;
            };
            let offset = op.moved as u64;
            let extra = op.extra();
            let (head, end) = (Data { receive: extra.remote, offset }, extra.wanted);
            let one_rail = extra.in_order || !self.settings.stripe;
            let (at, link, limits) = self.next_rail(rank, one_rail, full).ok_or(SendError::Busy)?;

            let (head, most) = (bytes_of(&head), limits.fragment);
            match self.send_piece(id, Piece { link, kind: wire::DATA, head, most, end }) {
                Ok(_) => {
                    let len = most.min(end - offset as usize) as f64;
                    self.state.peers[rank].links[at].load += len / f64::from(limits.speed.max(1));
                }
                Err(SendError::TooLong) => return Err(SendError::TooLong),
                Err(_) => full |= 1 << at,
            }
        }
        Ok(())
    }

    /// The link that has carried the least for its speed. When the speeds are unknown or wrong,
    /// the slower link is full more often, which shares the bytes out all the same.
    fn next_rail(
        &self,
        rank: Rank,
        one_rail: bool,
        full: u64,
    ) -> Option<(usize, LinkId, btl::Limits)> {
        let peer = &self.state.peers[rank];
        let family = self.transports.family(peer.primary);
        let links = peer.links.iter().enumerate().take(u64::BITS as usize);
        let usable = links.filter(|&(at, link)| {
            let rail = !one_rail && self.transports.family(link.id) == family;
            full & 1 << at == 0 && link.limits.is_some() && (rail || link.id == peer.primary)
        });
        let (at, link) = usable.min_by(|(_, one), (_, other)| one.load.total_cmp(&other.load))?;
        Some((at, link.id, link.limits?))
    }
}
