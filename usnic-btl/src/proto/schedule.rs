//! Which connections need attention, so that idle ones cost nothing.
//!
//! The queues name peers. An entry may outlive its connection or its reason, so whoever takes one
//! out looks again.

use std::collections::{TryReserveError, VecDeque};
use std::mem;

use btl::{Peer, PeerMap};

use super::connection::Connection;
use super::{MICROSECOND, NEVER, Nanos};

bitflags::bitflags! {
    /// The queues that a connection is in.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(super) struct Queues: u8 {
        const URGENT = 1;
        const BULK = 2;
        const READY = 4;
        const TIMED = 8;
        const BURSTING = 16;
    }
}

#[derive(Debug)]
pub(super) struct Schedule {
    /// With a greeting, an acknowledgement or a datagram's worth of messages to send.
    pub(super) urgent: VecDeque<Peer>,
    /// With more to send. They take turns, a batch each, when nothing is urgent.
    pub(super) bulk: VecDeque<Peer>,
    /// With an event. They take turns, an event each.
    pub(super) ready: VecDeque<Peer>,
    /// Sent to since the last flush.
    pub(super) bursting: Vec<Peer>,
    /// With a timer running, none of which is due before `next_timer`.
    timed: Vec<Peer>,
    next_timer: Nanos,
    /// Every connection, by the time of its next health check.
    health_checks: VecDeque<(Nanos, Peer)>,
    /// Something that a sleeping caller may wait for has happened, other than an event.
    pub(super) made_progress: bool,
}

impl Schedule {
    pub(super) fn new() -> Self {
        Self {
            urgent: VecDeque::new(),
            bulk: VecDeque::new(),
            ready: VecDeque::new(),
            bursting: Vec::new(),
            timed: Vec::new(),
            next_timer: NEVER,
            health_checks: VecDeque::new(),
            made_progress: false,
        }
    }

    /// Makes room for all that so many `connections` can add: one entry each in every queue. Any
    /// further entry takes the place of one that was taken out.
    pub(super) fn reserve(&mut self, connections: usize) -> Result<(), TryReserveError> {
        self.urgent.try_reserve(connections)?;
        self.bulk.try_reserve(connections)?;
        self.ready.try_reserve(connections)?;
        self.bursting.try_reserve(connections)?;
        self.timed.try_reserve(connections)?;
        // Existing connections already have their entries.
        self.health_checks.try_reserve(1)
    }

    /// Puts `connection` where it now belongs. Every change to a connection ends with this.
    #[inline]
    pub(super) fn reschedule<A>(&mut self, connection: &mut Connection<A>) {
        let deadline = connection.deadline();
        self.next_timer = self.next_timer.min(deadline);
        self.made_progress |= connection.sender().is_some_and(|sender| sender.take_room());
        let mut due = connection.output();
        due.set(Queues::READY, connection.has_event());
        due.set(Queues::TIMED, deadline != NEVER);
        self.enter(connection, due);
    }

    #[inline(always)]
    pub(super) fn enter<A>(&mut self, connection: &mut Connection<A>, queues: Queues) {
        let (new, peer) = (queues - connection.queues, connection.peer);
        if new.is_empty() {
            return;
        }
        connection.queues |= new;
        if new.contains(Queues::URGENT) {
            self.urgent.push_back(peer);
        }
        if new.contains(Queues::BULK) {
            self.bulk.push_back(peer);
        }
        if new.contains(Queues::READY) {
            self.ready.push_back(peer);
        }
        if new.contains(Queues::TIMED) {
            self.timed.push(peer);
        }
        if new.contains(Queues::BURSTING) {
            self.bursting.push(peer);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Nanos {
        self.health_checks.front().map_or(NEVER, |&(at, _)| at).min(self.next_timer)
    }

    /// Runs the timers that are due.
    pub(super) fn expire<A>(&mut self, now: Nanos, connections: &mut PeerMap<Connection<A>>) {
        if now < self.next_timer {
            return;
        }
        self.next_timer = NEVER;
        let mut timed = mem::take(&mut self.timed);
        timed.retain(|&peer| {
            let Some(connection) = connections.get_mut(peer) else { return false };
            connection.queues |= Queues::TIMED;
            connection.expire(now);
            self.reschedule(connection);
            connection.queues.set(Queues::TIMED, connection.deadline() != NEVER);
            connection.queues.contains(Queues::TIMED)
        });
        // The more there are to walk, the coarser the timers, which bounds the share of time spent.
        self.next_timer = self.next_timer.max(now + timed.len() as Nanos * MICROSECOND);
        self.timed = timed;
    }

    pub(super) fn plan_health_check<A>(
        &mut self,
        connection: &mut Connection<A>,
        now: Nanos,
        gap: Nanos,
    ) {
        // Rounding lets one wake-up serve many connections. It goes down because every wake-up is
        // a little late, and a time-out is a number of checks.
        let step = gap / 8;
        connection.next_health_check = (now + gap) / step * step;
        self.health_checks.push_back((connection.next_health_check, connection.peer));
    }

    /// Takes out a health check that is due.
    pub(super) fn next_health_check(&mut self, now: Nanos) -> Option<(Nanos, Peer)> {
        let due = self.health_checks.front().is_some_and(|&(at, _)| at <= now);
        if due { self.health_checks.pop_front() } else { None }
    }
}
