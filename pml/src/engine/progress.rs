//! The event loop: polling, chores and sleep.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread;

use btl::{Armed, Btl, Event, Kind};
use rustix::event::epoll;
use rustix::time::{ClockId, clock_gettime};

use super::transports::LinkId;
use super::wire::{self, Control, Label, split, violation};
use super::{Engine, State};
use crate::compose::Transport;
use crate::driver::{Backoff, sleep_on};
use crate::{Deadline, Error, Rank, Result};

/// One round in this many polls every transport in use, however busy the last one is.
const FAIR: u32 = 32;
/// One round in this many reads the clock.
const GLANCE: u32 = 1024;
/// The most rounds in a call that does not wait.
const BATCH: u32 = 64;

/// What is left to do about a packet once the transport has it back.
type Remainder = btl::Result<Option<Box<Control>>>;

impl Engine {
    /// Handles an event or so, and says whether anything happened.
    ///
    /// Taking one message at a time leaves the others in the transport until they are asked for,
    /// where they cost no copy and hold their sender back.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        self.rounds = self.rounds.wrapping_add(1);
        let links = self.transports.slots.get(self.recent).map_or(0, |slot| slot.links);
        let mut worked = links > 0 && self.poll(self.recent);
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
        if let Some((kind, packet)) = self.transports.loopback.poll() {
            let me = self.state.peers.me;
            let remainder = self.state.packet(me, kind, packet);
            self.follow_up(me, LinkId::LOOPBACK, remainder);
            worked = true;
        }
        worked | ((all || self.rounds.is_multiple_of(GLANCE)) && self.glance())
    }

    /// Once in a tick of the coarse clock, looks after what is rarely urgent: transports that
    /// nobody uses yet, whose polls may cost a system call, and timers.
    fn glance(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        if std::mem::replace(&mut self.last_glance, now) == now {
            return false;
        }
        self.report_if_due();
        let mut worked = self.seek_a_sender();
        for slot in 0..self.transports.slots.len() {
            worked |= self.transports.slots[slot].links == 0 && self.poll(slot);
        }
        worked
    }

    /// Handles one event of a transport, if it has any.
    #[inline(never)]
    pub(super) fn poll(&mut self, slot: usize) -> bool {
        let event = match &mut self.transports.slots[slot].transport {
            Transport::Inlined(transport) => transport.poll(),
            Transport::Boxed(transport) => transport.poll(),
        };
        let link = |peer| LinkId { slot: slot as u32, peer };
        match event {
            None => return false,
            Some(Event::Message { peer, kind, data }) => {
                let rank = self.state.peers.rank_of(peer);
                let remainder = self.state.packet(rank, kind, data);
                if !matches!(remainder, Ok(None)) {
                    self.follow_up(rank, link(peer), remainder);
                }
            }
            Some(Event::Connected { peer, limits }) => self.link_up(link(peer), limits),
            Some(Event::Unreachable { peer, error }) => self.link_unreachable(link(peer), &error),
            Some(Event::Closed { peer }) => self.link_ended(link(peer), None),
            Some(Event::Failed { peer, error }) => self.link_ended(link(peer), Some(error)),
            Some(_) => {}
        }
        true
    }

    #[inline(never)]
    fn follow_up(&mut self, rank: Rank, link: LinkId, remainder: Remainder) {
        let outcome = remainder.and_then(|control| match control {
            Some(control) => self.control(rank, *control),
            None => Ok(()),
        });
        if let Err(cause) = outcome {
            self.cut_off(rank, link, cause);
        }
    }

    fn control(&mut self, rank: Rank, control: Control) -> btl::Result<()> {
        tracing::trace!(rank = rank.0, ?control, "control packet");
        match control {
            Control::Offer(offer, grants) => self.on_offer(rank, offer, grants),
            Control::Pull { head, note, grants } => self.on_pull(rank, head, note, &grants),
            Control::Fin(fin) => self.on_fin(rank, fin),
            Control::Put(receive) => self.state.on_put(rank, receive),
            Control::Retract(retract) => self.state.on_retract(rank, retract),
        }
    }

    /// Does what was put off, and says whether that got anywhere.
    #[inline(never)]
    pub(super) fn chores(&mut self) -> bool {
        (self.state.stirred, self.state.polling) = (false, false);
        self.judge_endings();
        self.collect_transfers();
        self.state.collect_writes();
        self.settle();
        self.pump_backlog();
        self.advance_close();
        let state = &mut self.state;
        state.chores = state.transfers > 0
            || state.phase.is_closing()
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

    /// Makes progress without waiting, until `check` has an answer or there is nothing to do.
    pub(crate) fn attempt<R>(
        &mut self,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        for _ in 0..BATCH {
            if let Some(answer) = check(self) {
                return Some(answer);
            }
            if !(self.progress() || self.glance()) {
                // A loop around a test must not keep the awaited rank off a shared core.
                self.fruitless = self.fruitless.wrapping_add(1);
                if self.fruitless.is_multiple_of(256) {
                    thread::yield_now();
                }
                return None;
            }
            self.fruitless = 0;
        }
        check(self)
    }

    /// Makes progress until `check` has an answer or the deadline passes.
    #[inline]
    pub(crate) fn block<R>(
        &mut self,
        deadline: Deadline,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(answer) = check(self) {
                return Some(answer);
            }
            if deadline.has_passed() {
                return self.attempt(check);
            }
            if self.progress() {
                backoff = Backoff::default();
            } else if backoff.is_spent(&self.settings.spin) {
                self.sleep(deadline);
            }
        }
    }

    #[cold]
    fn sleep(&mut self, deadline: Deadline) {
        let until = self.arm().earlier(deadline);
        sleep_on(self.descriptors(), until);
    }

    /// Gets ready to sleep on the descriptors, and says for how long that is safe.
    pub(crate) fn arm(&mut self) -> Deadline {
        if self.progress() || self.seek_a_sender() || self.state.polling {
            return Deadline::Now;
        }
        self.state.counters.sleeps += 1;
        // The next round polls, and so disarms, every transport.
        self.armed = true;
        self.rounds |= FAIR - 1;
        let mut until = self.next_report;
        for slot in &mut self.transports.slots {
            match slot.transport.get_mut().arm() {
                Armed::Ready => return Deadline::Now,
                Armed::Until(time) => until = until.earlier(time.into()),
                Armed::Idle => {}
            }
        }
        until
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.transports.slots.iter().map(|slot| slot.transport.get().descriptor())
    }

    /// One descriptor that is readable whenever any transport's is.
    pub(crate) fn merge_descriptors(&self) -> Result<OwnedFd> {
        let merge = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for descriptor in self.descriptors() {
                epoll::add(&set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            rustix::io::Result::Ok(set)
        };
        merge().map_err(|error| Error::setup(btl::Error::os("making an epoll set", error)))
    }

    pub(crate) fn count_thread_failure(&mut self) {
        self.state.counters.thread_failures += 1;
    }
}

impl State {
    #[inline(always)]
    fn packet(&mut self, rank: Rank, kind: Kind, packet: &[u8]) -> Remainder {
        if kind == wire::EAGER
            && let Some((label, data)) = split::<Label>(packet)
        {
            return self.on_eager(label.from(rank), data).map(|()| None);
        }
        self.other_packet(rank, kind, packet)
    }

    #[inline(never)]
    fn other_packet(&mut self, rank: Rank, kind: Kind, packet: &[u8]) -> Remainder {
        self.peers.meet(rank);
        let handled = match kind {
            wire::FIRST => split(packet).map(|(head, data)| self.on_first(rank, head, data)),
            wire::MORE => split(packet).map(|(offset, data)| self.on_more(rank, offset, data)),
            wire::DATA => split(packet).map(|(head, data)| self.on_data(rank, head, data)),
            wire::CREDIT => split(packet).map(|(bytes, _)| self.on_credit(rank, bytes)),
            _ => match Control::parse(kind, packet) {
                Some(control) => return Ok(Some(Box::new(control))),
                None => None,
            },
        };
        handled.unwrap_or_else(|| Err(violation("a malformed packet"))).map(|()| None)
    }
}
