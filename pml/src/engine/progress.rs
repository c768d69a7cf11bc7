//! One round of progress: polling the transports, acting on their events, and chores.

use btl::{Btl, Event, Kind, Limits, Peer};
use rustix::time::{ClockId, clock_gettime};

use super::transports::LinkId;
use super::wire::{self, Control, Label, split, violation};
use super::{Engine, State};
use crate::Rank;
use crate::compose::{Inlined, Transport};

/// One round in this many polls every transport in use, however busy the last one is.
pub(super) const FAIR: u32 = 32;
/// One round in this many reads the clock.
const GLANCE: u32 = 1024;

/// The most messages taken in one round.
const RUN: u32 = 16;
/// The most events taken from a transport in one go.
const DRAIN: usize = 1 << 16;

/// What is left to do about an event once the transport can be called again.
enum Sequel {
    /// A step of a handshake, or why the packet was unacceptable.
    Packet(Peer, btl::Result<Control>),
    Connected(Peer, Limits),
    Unreachable(Peer, btl::Error),
    Ended(Peer, Option<btl::Error>),
}

impl Engine {
    /// Handles an event or so, and says whether anything happened.
    ///
    /// Taking one message at a time leaves the others in the transport until they are asked for,
    /// where they cost no copy and hold their sender back.
    #[inline(never)]
    pub(crate) fn progress(&mut self) -> bool {
        self.rounds = self.rounds.wrapping_add(1);
        let links = self.transports.slots.get(self.recent).map_or(0, |slot| slot.links);
        let mut worked = links > 0 && self.poll_inline(self.recent);
        let others = self.transports.links > links || !self.transports.loopback.is_empty();
        if self.rounds.is_multiple_of(FAIR) || (others && !worked) {
            worked |= self.poll_others();
        }
        if self.state.chores {
            worked |= self.chores();
        }
        worked
    }

    #[inline(never)]
    fn poll_others(&mut self) -> bool {
        let (polled, all) = (self.recent, std::mem::take(&mut self.armed));
        let mut worked = false;
        for slot in 0..self.transports.slots.len() {
            let in_use = self.transports.slots[slot].links > 0;
            if (if in_use { slot != polled } else { all }) && self.poll(slot) {
                (worked, self.recent) = (true, slot);
            }
        }
        worked |= self.poll_loopback();
        worked | ((all || self.rounds.is_multiple_of(GLANCE)) && self.glance())
    }

    fn poll_loopback(&mut self) -> bool {
        let Some((kind, data)) = self.transports.loopback.poll() else { return false };
        let peer = Peer(self.state.peers.me.0);
        if let Some(sequel) = self.state.arrive(Event::Message { peer, kind, data }) {
            self.follow_up(LinkId::LOOPBACK.slot, sequel);
        }
        true
    }

    /// Takes in what has reached the transports.
    pub(super) fn drain_transports(&mut self) {
        for slot in 0..self.transports.slots.len() {
            (0..DRAIN).all(|_| self.poll(slot));
        }
    }

    /// Takes in what this worker has sent to itself.
    pub(super) fn drain_own_messages(&mut self) {
        let me = self.state.peers.me;
        while self.poll_loopback()
            || self.state.peers.get(me).is_some_and(|own| !own.queue.is_empty())
        {
            self.pump(me);
        }
    }

    /// Once in a tick of the coarse clock, looks after what is rarely urgent: transports that
    /// nobody uses yet, whose polls may cost a system call, and timers.
    pub(super) fn glance(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        if std::mem::replace(&mut self.last_glance, now) == now {
            return false;
        }
        self.report_if_due();
        self.warn_if_stalled();
        self.state.chores |= self.state.deferred.is_pending();
        let mut worked = self.seek_a_sender() | self.fetch_waiting();
        for slot in 0..self.transports.slots.len() {
            worked |= self.transports.slots[slot].links == 0 && self.poll(slot);
        }
        worked
    }

    /// Lets earlier sends move, once in a tick of the coarse clock. A program that only starts sends
    /// would otherwise never hear that their receivers are waiting.
    pub(super) fn catch_up(&mut self) {
        if self.in_flight() > self.state.posted.len() as u64 {
            let now = clock_gettime(ClockId::MonotonicCoarse);
            if std::mem::replace(&mut self.last_catch_up, now) != now {
                self.attempt(|_| None::<()>);
            }
        }
    }

    /// Handles one event of a transport, if it has any.
    #[inline(never)]
    fn poll(&mut self, slot: usize) -> bool {
        self.poll_inline(slot)
    }

    #[inline(always)]
    fn poll_inline(&mut self, slot: usize) -> bool {
        // Each arm takes its own event apart, so that the inlined one's never goes through memory.
        let arrival = match &mut self.transports.slots[slot].transport {
            Transport::Inlined(transport) => self.state.poll_inlined(transport),
            Transport::Boxed(transport) => self.state.poll_boxed(&mut **transport),
        };
        match arrival {
            None => return false,
            Some(None) => {}
            Some(Some(sequel)) => self.follow_up(slot as u32, sequel),
        }
        true
    }

    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "the fast path passes one word")]
    fn follow_up(&mut self, slot: u32, sequel: Box<Sequel>) {
        let link = |peer| LinkId { slot, peer };
        match *sequel {
            Sequel::Packet(peer, control) => {
                let rank = self.state.peers.rank_of(peer);
                if let Err(cause) = control.and_then(|control| self.control(rank, control)) {
                    self.cut_off(rank, link(peer), cause);
                }
            }
            Sequel::Connected(peer, limits) => self.link_up(link(peer), limits),
            Sequel::Unreachable(peer, error) => self.link_unreachable(link(peer), &error),
            Sequel::Ended(peer, cause) => self.link_ended(link(peer), cause),
        }
    }

    fn control(&mut self, rank: Rank, control: Control) -> btl::Result<()> {
        tracing::trace!(rank = rank.0, ?control, "control packet");
        match control {
            Control::Offer(offer, grants) => self.on_offer(rank, offer, grants),
            Control::Pull { head, note, grants } => self.on_pull(rank, head, note, &grants),
            Control::Fin(fin) => self.on_fin(rank, fin),
            Control::Put(receive) => self.state.on_put(rank, receive),
            Control::Leaving => self.on_leaving(rank),
        }
    }

    /// Does what was put off, and says whether that got anywhere.
    #[inline(never)]
    pub(super) fn chores(&mut self) -> bool {
        (self.state.stirred, self.state.polling) = (false, false);
        self.run_deferred();
        self.judge_endings();
        self.collect_transfers();
        self.state.collect_writes();
        self.settle();
        self.pump_backlog();
        self.advance_close();
        let state = &mut self.state;
        state.chores = state.transfers > 0
            || state.phase.is_closing()
            || state.deferred.is_pending()
            || !(state.backlog.is_empty()
                && state.endings.is_empty()
                && state.settling.is_empty()
                && state.writes.is_empty());
        state.stirred
    }

    /// Sends the replies that a call outside `progress` has caused.
    #[inline]
    pub(super) fn tidy(&mut self) {
        if self.state.chores {
            self.chores();
        }
    }
}

impl State {
    /// Goes on for a few more messages while receives are waiting for them.
    #[inline(always)]
    fn poll_inlined(&mut self, transport: &mut Inlined) -> Option<Option<Box<Sequel>>> {
        let mut taken = 0;
        while let Some(event) = transport.poll() {
            let short = match event {
                Event::Message { peer, data, .. } if data.len() <= wire::SHORT => Some(peer),
                _ => None,
            };
            let sequel = self.arrive(event);
            taken += 1;
            if sequel.is_some() || self.posted.is_empty() || self.chores || taken == RUN {
                return Some(sequel);
            }
            if let Some(peer) = short.filter(|_| !self.posted.in_order().is_empty()) {
                self.take_short_run(transport, peer);
                if self.posted.is_empty() {
                    break;
                }
            }
        }
        (taken > 0).then_some(None)
    }

    #[inline(never)]
    fn poll_boxed(&mut self, transport: &mut dyn Btl) -> Option<Option<Box<Sequel>>> {
        transport.poll().map(|event| self.arrive(event))
    }

    /// Does all that needs an event's bytes.
    #[inline(always)]
    fn arrive(&mut self, event: Event<'_>) -> Option<Box<Sequel>> {
        let Event::Message { peer, kind, data } = event else { return Sequel::of(event) };
        match split::<Label>(data) {
            Some((label, data)) if kind == wire::EAGER => {
                let error = self.on_eager(label.from(self.peers.rank_of(peer)), data).err()?;
                Some(Box::new(Sequel::Packet(peer, Err(error))))
            }
            _ => self.other_packet(peer, kind, data),
        }
    }

    #[inline(never)]
    fn other_packet(&mut self, peer: Peer, kind: Kind, packet: &[u8]) -> Option<Box<Sequel>> {
        let rank = self.peers.rank_of(peer);
        self.peers.meet(rank);
        let handled = match kind {
            wire::FIRST => split(packet).map(|(head, data)| self.on_first(rank, head, data)),
            wire::MORE => split(packet).map(|(offset, data)| self.on_more(rank, offset, data)),
            wire::DATA => split(packet).map(|(head, data)| self.on_data(rank, head, data)),
            wire::RETRACT => split(packet).map(|(send, _)| self.on_retract(rank, send)).map(Ok),
            wire::CREDIT => split(packet).map(|(bytes, _)| self.on_credit(rank, bytes)),
            wire::FLUSH => packet.is_empty().then(|| self.on_flush(rank)).map(Ok),
            wire::FLUSHED => packet.is_empty().then(|| self.on_flushed(rank)).map(Ok),
            _ => None,
        };
        let control = match handled {
            Some(outcome) => Err(outcome.err()?),
            None => Control::parse(kind, packet).ok_or_else(|| violation("a malformed packet")),
        };
        Some(Box::new(Sequel::Packet(peer, control)))
    }
}

impl Sequel {
    #[cold]
    fn of(event: Event<'_>) -> Option<Box<Self>> {
        Some(Box::new(match event {
            Event::Connected { peer, limits } => Self::Connected(peer, limits),
            Event::Unreachable { peer, error } => Self::Unreachable(peer, error),
            Event::Closed { peer } => Self::Ended(peer, None),
            Event::Failed { peer, error } => Self::Ended(peer, Some(error)),
            _ => return None,
        }))
    }
}
