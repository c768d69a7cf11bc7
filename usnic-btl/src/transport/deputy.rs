//! The thread that runs the engine while its owner does not.
//!
//! Once a tick the deputy knocks, by setting a flag that the owner's next poll clears. If its last
//! knock is still unanswered, the owner is busy elsewhere and the deputy takes over. The owner thus
//! pays one load for each poll, and a lock that nobody else wants.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};

use super::engine::Engine;
use crate::carrier::Carrier;

const TICK: Duration = Duration::from_millis(1);
/// Each knock takes the core from the owner for a moment. One that keeps answering is therefore
/// knocked for less and less often, down to this.
const LONGEST_TICK: Duration = Duration::from_millis(4);

/// For this many ticks after taking over, an idle deputy only looks in once a tick. Sleeping on
/// the carrier would have it woken, and take the core, just when its owner comes back to talk.
const LINGER: u32 = 50;

/// What the owner and the deputy share.
#[derive(Debug)]
pub(super) struct Shared<C: Carrier> {
    desk: Mutex<Desk<C>>,
    /// Only a hint about whose turn it is: the lock orders everything.
    knock: AtomicBool,
    pub(super) owner_bell: Bell,
    deputy_bell: Bell,
}

#[derive(Debug)]
pub(super) struct Desk<C: Carrier> {
    pub(super) engine: Engine<C>,
    pub(super) owner: Owner,
    /// While the deputy sleeps for longer than a tick, the time at which it will wake by itself.
    parked_until: Option<Duration>,
    dismissed: bool,
    /// The turns that the deputy has taken.
    pub(super) turns: u64,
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
        let desk =
            Desk { engine, owner: Owner::Awake, parked_until: None, dismissed: false, turns: 0 };
        Ok(Self {
            desk: Mutex::new(desk),
            knock: AtomicBool::new(true),
            owner_bell: Bell::new()?,
            deputy_bell: Bell::new()?,
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Desk<C>> {
        // A fill closure may panic under the lock, but only before anything has changed.
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the deputy has knocked. The owner must then take a turn, and [`answer`](Self::answer).
    #[inline]
    pub(super) fn knocked(&self) -> bool {
        self.knock.load(Relaxed)
    }

    #[inline]
    pub(super) fn answer(&self) {
        self.knock.store(false, Relaxed);
    }

    /// Ends a call of the owner's. If it proves to be the last for a long time, the deputy must
    /// not sleep through what it has left to do.
    #[inline]
    pub(super) fn leave(&self, mut desk: MutexGuard<'_, Desk<C>>) {
        let Some(until) = desk.parked_until else { return };
        if desk.engine.deadline().is_some_and(|deadline| deadline < until) {
            desk.parked_until = None;
            drop(desk);
            self.deputy_bell.ring();
        }
    }

    pub(super) fn dismiss(&self) {
        self.lock().dismissed = true;
        self.deputy_bell.ring();
    }

    /// Starts the deputy. It cannot wait for the first connection, because a peer tells a path that
    /// is broken from an owner that is busy by the deputy's answer. Until then it only sleeps.
    pub(super) fn appoint(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let (shared, carrier) = (Arc::clone(self), {
            let mut desk = self.lock();
            desk.parked_until = Some(Duration::MAX);
            desk.engine.carrier.as_fd().try_clone_to_owned()?
        });
        let builder = thread::Builder::new().name("usnic-deputy".into());
        with_signals_blocked(|| builder.spawn(move || shared.serve(carrier.as_fd())))
    }

    fn serve(&self, carrier: BorrowedFd<'_>) {
        let (mut absence, mut tick) = (LINGER, TICK);
        self.sleep(Some(carrier), None);
        loop {
            if !self.knock.swap(true, Relaxed) {
                absence = 0;
                if self.sleep(None, Some(tick)) && self.lock().dismissed {
                    return;
                }
                tick = (tick + tick / 8).min(LONGEST_TICK);
                continue;
            }
            let mut desk = self.lock();
            if desk.dismissed {
                return;
            }
            let before = desk.engine.core.datagrams();
            desk.engine.turn();
            desk.engine.transmit();
            desk.turns += 1;
            let active = desk.engine.core.datagrams() != before;
            if desk.owner == Owner::Armed {
                // The news stays for `arm` to take: a poll in between silences the bell.
                let core = &desk.engine.core;
                if core.has_event() || core.has_progress() {
                    desk.owner = Owner::Called;
                    self.owner_bell.ring();
                }
            }

            (absence, tick) = (absence.saturating_add(1), TICK);
            let deadline = desk.engine.deadline();
            let time = deadline.map(|deadline| deadline.saturating_sub(desk.engine.now()));
            let linger = absence < LINGER && desk.owner == Owner::Awake && !active;
            desk.parked_until = (!linger).then(|| deadline.unwrap_or(Duration::MAX));
            drop(desk);
            if linger {
                self.sleep(None, Some(time.map_or(TICK, |time| time.min(TICK))));
            } else {
                self.sleep(Some(carrier), time);
            }
        }
    }

    /// Returns whether the bell has rung.
    fn sleep(&self, carrier: Option<BorrowedFd<'_>>, time: Option<Duration>) -> bool {
        let bell = self.deputy_bell.as_fd();
        let mut set =
            [bell, carrier.unwrap_or(bell)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let timeout = time.and_then(|time| Timespec::try_from(time).ok());
        if rustix::event::poll(&mut set, timeout.as_ref()).is_err() {
            // The kernel is short of memory. Looking in once a tick still does the job.
            thread::sleep(TICK);
            return true;
        }
        let rung = !set[0].revents().is_empty();
        if rung {
            self.deputy_bell.silence();
        }
        rung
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

/// A descriptor that is readable from when it is rung until it is silenced.
#[derive(Debug)]
pub(super) struct Bell(OwnedFd);

impl Bell {
    fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    #[cold]
    fn ring(&self) {
        // This fails only if the bell is already ringing as hard as it can.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    #[cold]
    pub(super) fn silence(&self) {
        // This fails only if the bell is silent.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
