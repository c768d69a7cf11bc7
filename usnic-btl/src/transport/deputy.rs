//! The thread that runs the engine while its owner does not.
//!
//! The owner holds a lease on the engine, which its polls renew by putting the deputy's alarm off.
//! If the alarm goes off, the owner is busy elsewhere and the deputy takes over. An owner that keeps
//! polling thus never loses its core to the deputy. It pays one system call in each tick, and a lock
//! that nobody else wants.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags};

use super::engine::{Engine, now};
use super::signals::{Alarm, Bell};
use crate::carrier::Carrier;

/// How often a lease is renewed. It runs for twice as long.
const TICK: Duration = Duration::from_millis(1);

/// For this many ticks after taking over, an idle deputy only looks in once a tick. Sleeping on
/// the carrier would have it woken, and take the core, just when its owner comes back to talk.
const LINGER: u32 = 50;

/// What the owner and the deputy share.
#[derive(Debug)]
pub(super) struct Shared<C: Carrier> {
    desk: Mutex<Desk<C>>,
    pub(super) bell: Bell,
    /// Wakes the deputy. It is set only under the lock, so no setting undoes one that it has not seen.
    alarm: Alarm,
}

#[derive(Debug)]
pub(super) struct Desk<C: Carrier> {
    pub(super) engine: Engine<C>,
    pub(super) owner: Owner,
    /// When the owner's lease ends, or `None` once the deputy has found it over.
    lease: Option<Duration>,
    /// While the deputy sleeps on the carrier, the time of its alarm.
    parked_until: Option<Duration>,
    dismissed: bool,
    /// The turns that the deputy has taken.
    pub(super) turns: u64,
}

impl<C: Carrier> Desk<C> {
    /// Whether the owner must take a turn to get the engine back.
    #[inline]
    pub(super) fn is_lapsed(&self) -> bool {
        self.lease.is_none()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Awake,
    Armed,
    /// Armed, and its bell has been rung.
    Called,
}

impl<C: Carrier> Shared<C> {
    pub(super) fn new(engine: Engine<C>) -> io::Result<Self> {
        let (owner, parked_until) = (Owner::Awake, Some(Duration::MAX));
        let desk = Desk { engine, owner, lease: None, parked_until, dismissed: false, turns: 0 };
        Ok(Self { desk: Mutex::new(desk), bell: Bell::new()?, alarm: Alarm::new()? })
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Desk<C>> {
        // A fill closure may panic under the lock, but only before anything has changed.
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that the owner has taken a turn at `now`.
    #[inline]
    pub(super) fn attend(&self, desk: &mut Desk<C>, now: Duration) {
        // Without connections nothing is urgent, and the deputy may as well stay asleep.
        if desk.lease.is_none_or(|end| end <= now + TICK) && !desk.engine.core.is_idle() {
            self.renew(desk, now + 2 * TICK);
        }
    }

    #[cold]
    fn renew(&self, desk: &mut Desk<C>, end: Duration) {
        desk.lease = Some(end);
        // A deputy that sleeps on the carrier has to get off it, or every datagram would stir it.
        desk.parked_until = desk.parked_until.map(|_| Duration::ZERO);
        self.alarm.set(desk.parked_until.unwrap_or(end));
    }

    /// Ends a call of the owner's. If it proves to be the last for a long time, the deputy must
    /// not sleep through what it has left to do.
    #[inline]
    pub(super) fn leave(&self, mut desk: MutexGuard<'_, Desk<C>>) {
        if desk.parked_until.is_some() {
            self.bring_forward(&mut desk);
        }
    }

    #[cold]
    fn bring_forward(&self, desk: &mut Desk<C>) {
        if let Some(deadline) = desk.engine.deadline()
            && Some(deadline) < desk.parked_until
        {
            desk.parked_until = Some(deadline);
            self.alarm.set(deadline);
        }
    }

    pub(super) fn dismiss(&self) {
        let mut desk = self.lock();
        desk.dismissed = true;
        self.alarm.set(Duration::ZERO);
    }

    /// Starts the deputy. It cannot wait for the first connection, because a peer tells a path that
    /// is broken from an owner that is busy by the deputy's answer. Until then it only sleeps.
    pub(super) fn appoint(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let carrier = self.lock().engine.carrier.as_fd().try_clone_to_owned()?;
        let shared = Arc::clone(self);
        let builder = thread::Builder::new().name("usnic-deputy".into());
        with_signals_blocked(|| builder.spawn(move || shared.serve(carrier.as_fd())))
    }

    fn serve(&self, carrier: BorrowedFd<'_>) {
        let (mut absence, mut parked) = (LINGER, true);
        loop {
            self.sleep(parked.then_some(carrier));
            let mut desk = self.lock();
            if desk.dismissed {
                return;
            }
            let now = now();
            absence = if desk.is_lapsed() { absence.saturating_add(1) } else { 0 };
            desk.lease = desk.lease.filter(|&end| now < end);
            let until = if let Some(end) = desk.lease {
                parked = false;
                end
            } else {
                let active = self.stand_in(&mut desk);
                parked = active || absence >= LINGER || desk.owner != Owner::Awake;
                let latest = if parked { Duration::MAX } else { now + TICK };
                desk.engine.deadline().map_or(latest, |deadline| deadline.min(latest))
            };
            desk.parked_until = parked.then_some(until);
            self.alarm.set(until);
        }
    }

    /// Takes a turn in the owner's place, and returns whether any datagram came or went.
    fn stand_in(&self, desk: &mut Desk<C>) -> bool {
        let before = desk.engine.core.datagrams();
        desk.engine.turn();
        desk.engine.transmit();
        desk.turns += 1;
        let core = &desk.engine.core;
        // The news stays for `arm` to take: a poll in between silences the bell.
        if desk.owner == Owner::Armed && (core.has_event() || core.has_progress()) {
            desk.owner = Owner::Called;
            self.bell.ring();
        }
        core.datagrams() != before
    }

    fn sleep(&self, carrier: Option<BorrowedFd<'_>>) {
        let alarm = self.alarm.as_fd();
        let mut set =
            [alarm, carrier.unwrap_or(alarm)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        if rustix::event::poll(&mut set, None).is_err() {
            // The kernel is short of memory. Looking in once a tick still does the job.
            thread::sleep(TICK);
        }
    }
}

/// A thread inherits its creator's mask, and the program's signals are not for ours.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a signal set is plain bits, and the calls get valid pointers.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        before
    };
    let result = work();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}
