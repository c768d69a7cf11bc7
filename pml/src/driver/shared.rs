//! Many threads, one lock.
//!
//! Waiters take turns at making progress. When they run out of patience one of them sleeps on the
//! transports, and the rest on a futex until that one wakes. Whoever uses the engine meanwhile may
//! have ended someone's wait or spent the transports' promise to wake the sleeper, and so wakes it
//! through an eventfd.
//!
//! A thread whose wait drags on while others keep starting theirs would only slow them down, since
//! they make its progress for it. So it naps, for a small part of the time that it has waited. If it
//! waits for one operation, the first of them to find that over wakes it early.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::futex;

use super::background::{Background, BackgroundFlags};
use super::backoff::{Backoff, Naps};
use super::lock::{BiasedLock, LockGuard};
use super::wait::{merge_descriptors, sleep_on};
use super::{Driver, Outside, OwnedEngine};
use crate::engine::Engine;
use crate::requests::{Id, Ticket, Waiter};
use crate::{Deadline, Error, Result, Status};

/// The idle polls that a waiter makes before it lets go of the lock.
const POLLS: u32 = 4;

/// The parameter of a [`Handle`](crate::Handle), which any number of threads may use at once.
#[derive(Clone)]
pub struct Shared(Arc<Users>);

/// Lives as long as a handle, request or message does. The background thread holds only `common`.
struct Users {
    outside: Box<Outside>,
    common: Arc<Common>,
    background: Background,
}

pub(super) struct Common {
    state: BiasedLock<LockedState>,
    /// The futex of the threads that nap or wait for the sleeper. They read it under the lock,
    /// and it changes after whatever they wait for has.
    wakes: AtomicU32,
    transports: OwnedFd,
    wake_fd: OwnedFd,
    pub(super) flags: BackgroundFlags,
}

// After a panic inside, the engine has shut itself down.
impl std::panic::RefUnwindSafe for Common {}

struct LockedState {
    engine: OwnedEngine,
    sleeper: Sleeper,
    /// Counts the waits that were not answered at once, and so have made progress.
    waits: u64,
    /// The operations of the threads that nap.
    napping: Vec<Id>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Nobody,
    Asleep,
    Woken,
}

/// The lock, held. Dropping it wakes the sleeper, and then releases what the engine has let go of.
struct Guard<'a> {
    common: &'a Common,
    state: Option<LockGuard<'a, LockedState>>,
}

impl<'a> Guard<'a> {
    #[inline(always)]
    fn state(&mut self) -> &mut LockedState {
        self.state.as_mut().expect("the lock is held until the guard ends")
    }

    #[inline(always)]
    fn engine<R>(&mut self, work: impl FnOnce(&mut Engine) -> R) -> R {
        self.state().engine.enter(work)
    }

    /// Lets go of the lock after something that the sleeper need not know about.
    fn leave_quietly(mut self) {
        self.state = None;
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mut state) = self.state.take()
            && (state.sleeper == Sleeper::Asleep || state.engine.requests().has_released())
        {
            self.common.wake_and_release(state);
        }
    }
}

impl Common {
    /// Takes the lock, unless this thread is inside the engine.
    #[inline(always)]
    fn enter(&self) -> Option<Guard<'_>> {
        Some(Guard { common: self, state: Some(self.state.lock()?) })
    }

    #[inline(always)]
    fn enter_again(&self) -> Guard<'_> {
        self.enter().expect("this thread has left the engine")
    }

    #[cold]
    #[inline(never)]
    fn wake_and_release(&self, mut state: LockGuard<'_, LockedState>) {
        if state.sleeper == Sleeper::Asleep {
            state.sleeper = Sleeper::Woken;
            // It fails only when the count is full, and then it is readable already.
            let _ = rustix::io::write(&self.wake_fd, &1_u64.to_ne_bytes());
        }
        let released = state.engine.requests().take_released();
        drop(state);
        released.into_iter().for_each(Waiter::release);
    }

    /// Has the threads that sleep or nap look at the engine again.
    pub(super) fn wake_all(&self) {
        drop(self.enter());
        self.wake_followers();
    }

    /// Looks at the engine without waking anyone, once no other thread is asleep on the transports.
    pub(super) fn when_awake<R>(&self, look: impl FnOnce(&mut Engine) -> R) -> R {
        let mut guard = self.enter_again();
        if guard.state().sleeper != Sleeper::Nobody {
            self.follow(guard, Deadline::Never);
            guard = self.enter_again();
        }
        let seen = look(&mut guard.state().engine);
        guard.leave_quietly();
        seen
    }

    /// Waits with the `patience` given, or else with that of the settings. `check` is about the
    /// operation `id`, if there is one.
    #[inline(always)]
    pub(super) fn block<R>(
        &self,
        (id, until): (Option<Id>, Deadline),
        patience: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R> {
        let mut guard = self.enter().ok_or(Error::Reentered)?;
        let patience = patience.unwrap_or(guard.state().engine.settings().spin);
        let (mut backoff, mut naps) = (Backoff::default(), Naps::new(guard.state().waits));
        let (mut spent, mut first) = (false, true);
        let answer = loop {
            if let answer @ Some(_) = guard.engine(&mut check) {
                break answer;
            }
            guard.state().waits += u64::from(first);
            if until.has_passed() {
                self.give_way();
                break guard.engine(|engine| engine.poll_until(check));
            }
            let waits = guard.state().waits;
            let nap = naps.due(waits);
            match (guard.state().sleeper, nap) {
                // The first check may have started a connection, which the sleeper must see through.
                (Sleeper::Asleep, _) if first => drop(guard),
                (Sleeper::Asleep, _) => self.follow(guard, until),
                (Sleeper::Woken, _) if spent => self.follow(guard, until),
                (_, Some(nap)) => {
                    self.nap(guard, id, until.earlier(nap.into()));
                    (backoff, spent) = (Backoff::default(), false);
                }
                (Sleeper::Nobody, _) if spent => {
                    self.sleep(guard, until);
                    spent = false;
                }
                _ if guard.engine(|engine| (0..POLLS).any(|_| engine.progress())) => {
                    backoff = Backoff::default();
                    if let answer @ Some(_) = guard.engine(&mut check) {
                        break answer;
                    }
                    drop(guard);
                }
                _ => {
                    drop(guard);
                    self.give_way();
                    spent = backoff.is_spent(&patience, || self.state.give_up_bias());
                }
            }
            (guard, first) = (self.enter_again(), false);
            if guard.state().waits != waits {
                Backoff::note_other_users();
            }
        };
        if !guard.state().napping.is_empty() {
            self.end_naps(guard);
        }
        answer.ok_or(Error::TimedOut)
    }

    /// Lets another thread have the lock at once, since this one has nothing to do with it.
    #[inline]
    fn give_way(&self) {
        if self.state.is_wanted() {
            self.state.give_up_bias();
        }
    }

    /// Lets go of the lock without waking the sleeper, and waits until the followers are woken.
    fn follow(&self, guard: Guard<'_>, until: Deadline) {
        let seen = self.wakes.load(Relaxed);
        self.state.give_up_bias();
        guard.leave_quietly();
        let timeout = until.left().and_then(|left| left.try_into().ok());
        let _ = futex::wait(&self.wakes, futex::Flags::PRIVATE, seen, timeout.as_ref());
    }

    /// The caller has let go of the lock, or a follower could take its core and find that held.
    fn wake_followers(&self) {
        self.state.give_up_bias();
        self.wakes.fetch_add(1, Relaxed);
        let _ = futex::wake(&self.wakes, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    #[cold]
    fn nap(&self, mut guard: Guard<'_>, id: Option<Id>, until: Deadline) {
        let napping = &mut guard.state().napping;
        napping.extend(id.filter(|id| !napping.contains(id)));
        self.follow(guard, until);
    }

    #[cold]
    fn end_naps(&self, mut guard: Guard<'_>) {
        let LockedState { engine, napping, .. } = guard.state();
        let before = napping.len();
        napping.retain(|&id| !engine.requests().is_done(Ticket::in_flight(id)));
        if napping.len() < before {
            drop(guard);
            self.wake_followers();
        }
    }

    #[cold]
    fn sleep(&self, mut guard: Guard<'_>, until: Deadline) {
        self.state.give_up_bias();
        let safe = guard.engine(Engine::arm);
        if safe == Deadline::Now {
            drop(guard);
            return thread::yield_now();
        }
        guard.state().sleeper = Sleeper::Asleep;
        guard.leave_quietly();

        sleep_on([self.transports.as_fd(), self.wake_fd.as_fd()].into_iter(), safe.earlier(until));

        let mut guard = self.enter_again();
        if std::mem::replace(&mut guard.state().sleeper, Sleeper::Nobody) == Sleeper::Woken {
            let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        }
        guard.leave_quietly();
        self.wake_followers();
    }
}

impl Shared {
    pub(super) fn new(engine: OwnedEngine, outside: Box<Outside>) -> Result<Self> {
        let wake_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::setup(btl::Error::os("making an eventfd", error)))?;
        let transports = merge_descriptors(&engine)?;
        let state = LockedState { engine, sleeper: Sleeper::Nobody, waits: 0, napping: Vec::new() };
        let (state, wakes, flags) = (BiasedLock::new(state), 0.into(), BackgroundFlags::default());
        let common = Arc::new(Common { state, wakes, transports, wake_fd, flags });
        Ok(Self(Arc::new(Users { outside, common, background: Background::default() })))
    }

    /// Makes progress for a task, and takes the result of its operation. `None` if that is not over,
    /// and the task has polled for long enough.
    pub(crate) fn poll_in_task(
        &self,
        id: Id,
        backoff: &mut Backoff,
    ) -> Option<Poll<Result<Status>>> {
        let mut patience = Duration::ZERO;
        let outcome = self.block_on(Some(id), Deadline::Now, |engine| {
            patience = engine.settings().spin;
            engine.take_result(id)
        });
        match outcome {
            Ok(outcome) => Some(Poll::Ready(outcome)),
            Err(_) => (!backoff.is_spent_in_task(patience)).then_some(Poll::Pending),
        }
    }

    /// Has the background thread make progress, now that a future waits. Says whether it exists.
    pub(crate) fn serve_futures(&self) -> bool {
        self.0.common.flags.note_future();
        self.wake_background()
    }

    #[cold]
    fn wake_background(&self) -> bool {
        let exists = self.0.background.wake(&self.0.common);
        if !exists && let Some(mut guard) = self.0.common.enter() {
            guard.engine(Engine::count_thread_failure);
        }
        exists
    }
}

impl Drop for Users {
    fn drop(&mut self) {
        self.background.stop(&self.common);
    }
}

impl Driver for Shared {
    #[inline]
    fn outside(&self) -> &Outside {
        &self.0.outside
    }

    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let (answer, backlog) = self.0.common.enter()?.engine(
            #[inline(always)]
            |engine| (work(engine), engine.has_backlog()),
        );
        // A receive can end with its reply still in the backlog, and then nobody waits for that.
        if backlog {
            self.keep_moving();
        }
        Some(answer)
    }

    #[inline(always)]
    fn try_quickly<R>(&self, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        let mut state = self.0.common.state.lock_with_bias()?;
        if state.sleeper == Sleeper::Asleep { None } else { work(&mut state.engine) }
    }

    #[inline(never)]
    fn block_on<R>(
        &self,
        id: Option<Id>,
        until: Deadline,
        mut check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R> {
        let (common, mut backlog) = (&self.0.common, false);
        let outcome = common.block((id, until), None, |engine| {
            common.flags.note_poll();
            let answer = check(engine);
            backlog = engine.has_backlog();
            answer
        });
        // An operation that is over can still owe its peer a reply.
        if backlog {
            self.keep_moving();
        }
        outcome
    }

    #[inline]
    fn keep_moving(&self) {
        if !self.0.common.flags.is_watching() {
            self.wake_background();
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shared")
    }
}
