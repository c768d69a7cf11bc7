//! Many threads, one lock.
//!
//! Waiters take turns at making progress. When they run out of patience one of them sleeps on the
//! transports, and the rest on a condition variable until that one wakes. Whoever uses the engine
//! meanwhile may have ended someone's wait or spent the transports' promise to wake the sleeper,
//! and so wakes it through an eventfd.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::background::{Background, BackgroundFlags};
use super::backoff::Backoff;
use super::wait::{merge_descriptors, sleep_on};
use super::{Driver, OwnedEngine};
use crate::engine::Engine;
use crate::requests::Waiter;
use crate::{Deadline, Error, Result};

/// The parameter of a [`Handle`](crate::Handle), which any number of threads may use at once.
#[derive(Clone)]
pub struct Shared(Arc<Users>);

/// Lives as long as a handle, request or message does. The background thread holds only `common`.
struct Users {
    common: Arc<Common>,
    background: Background,
}

pub(super) struct Common {
    state: Mutex<LockedState>,
    /// The thread that is inside the engine. It is only ever compared with the reader's own mark,
    /// which no other thread writes, so it needs no ordering.
    inside: AtomicUsize,
    sleeper_woke: Condvar,
    transports: OwnedFd,
    wake_fd: OwnedFd,
    pub(super) flags: BackgroundFlags,
}

struct LockedState {
    engine: OwnedEngine,
    sleeper: Sleeper,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Nobody,
    Asleep,
    Woken,
}

/// Tells this thread from all others that are alive.
fn thread_mark() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// The lock, held. Dropping it wakes the sleeper, and then releases what the engine has let go of.
struct Guard<'a> {
    common: &'a Common,
    state: Option<MutexGuard<'a, LockedState>>,
}

impl<'a> Guard<'a> {
    fn state(&mut self) -> &mut LockedState {
        self.state.as_mut().expect("the lock is held until the guard ends")
    }

    fn engine<R>(&mut self, work: impl FnOnce(&mut Engine) -> R) -> R {
        self.state().engine.enter(work)
    }

    /// Keeps the lock for something that the sleeper need not know about.
    fn into_lock(mut self) -> MutexGuard<'a, LockedState> {
        self.common.inside.store(0, Ordering::Relaxed);
        self.state.take().expect("the lock is held until the guard ends")
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        self.common.inside.store(0, Ordering::Relaxed);
        if state.sleeper == Sleeper::Asleep {
            state.sleeper = Sleeper::Woken;
            // It fails only when the count is full, and then it is readable already.
            let _ = rustix::io::write(&self.common.wake_fd, &1_u64.to_ne_bytes());
        }
        if let Some(waiters) = state.engine.requests().take_released() {
            drop(state);
            Waiter::release(waiters);
        }
    }
}

impl Common {
    /// After a panic inside, the engine has shut itself down, so poison means nothing more.
    fn lock(&self) -> MutexGuard<'_, LockedState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self) -> Option<Guard<'_>> {
        let me = thread_mark();
        if self.inside.load(Ordering::Relaxed) == me {
            return None;
        }
        let state = Some(self.lock());
        self.inside.store(me, Ordering::Relaxed);
        Some(Guard { common: self, state })
    }

    /// Has the sleeper, if there is one, look at the engine again.
    pub(super) fn wake_sleeper(&self) {
        drop(self.enter());
    }

    /// Looks at the engine without waking anyone, once no other thread is asleep on the transports.
    pub(super) fn when_awake<R>(&self, look: impl FnOnce(&mut Engine) -> R) -> R {
        let mut state = self.lock();
        if state.sleeper != Sleeper::Nobody {
            state = self.sleeper_woke.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        look(&mut state.engine)
    }

    /// Waits with the `patience` given, or else with that of the settings.
    pub(super) fn block<R>(
        &self,
        until: Deadline,
        patience: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R> {
        let (mut backoff, mut spent, mut first) = (Backoff::default(), false, true);
        loop {
            let mut guard = self.enter().ok_or(Error::Reentered)?;
            if let Some(answer) = guard.engine(&mut check) {
                return Ok(answer);
            }
            if until.has_passed() {
                return guard.engine(|engine| engine.poll_until(check)).ok_or(Error::TimedOut);
            }
            let sleeper = guard.state().sleeper;
            match sleeper {
                // The first check may have started a connection, which the sleeper must see through.
                _ if std::mem::take(&mut first) => drop(guard),
                Sleeper::Asleep => self.wait_for_sleeper(guard, until),
                Sleeper::Woken if spent => self.wait_for_sleeper(guard, until),
                Sleeper::Nobody if spent => {
                    self.sleep(guard, until);
                    spent = false;
                }
                _ if guard.engine(Engine::progress) => backoff = Backoff::default(),
                _ => {
                    let patience = patience.unwrap_or(guard.state().engine.settings().spin);
                    drop(guard);
                    spent = backoff.is_spent(&patience);
                }
            }
        }
    }

    fn wait_for_sleeper(&self, guard: Guard<'_>, until: Deadline) {
        let state = guard.into_lock();
        match until.left() {
            Some(left) => drop(self.sleeper_woke.wait_timeout(state, left)),
            None => drop(self.sleeper_woke.wait(state)),
        }
    }

    fn sleep(&self, mut guard: Guard<'_>, until: Deadline) {
        let safe = guard.engine(Engine::arm);
        if safe == Deadline::Now {
            drop(guard);
            return thread::yield_now();
        }
        guard.state().sleeper = Sleeper::Asleep;
        drop(guard.into_lock());

        sleep_on([self.transports.as_fd(), self.wake_fd.as_fd()].into_iter(), safe.earlier(until));

        let mut state = self.lock();
        if std::mem::replace(&mut state.sleeper, Sleeper::Nobody) == Sleeper::Woken {
            let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        }
        self.sleeper_woke.notify_all();
    }
}

impl Shared {
    pub(crate) fn new(engine: OwnedEngine) -> Result<Self> {
        let wake_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let common = Common {
            wake_fd: wake_fd
                .map_err(|error| Error::setup(btl::Error::os("making an eventfd", error)))?,
            transports: merge_descriptors(&engine)?,
            state: Mutex::new(LockedState { engine, sleeper: Sleeper::Nobody }),
            inside: AtomicUsize::new(0),
            sleeper_woke: Condvar::new(),
            flags: BackgroundFlags::default(),
        };
        Ok(Self(Arc::new(Users { common: Arc::new(common), background: Background::default() })))
    }

    /// Has the background thread make progress, now that a future waits. Says whether it exists.
    pub(crate) fn serve_futures(&self) -> bool {
        self.0.common.flags.note_future();
        self.wake_background()
    }

    #[cold]
    fn wake_background(&self) -> bool {
        let exists = self.0.background.wake(&self.0.common);
        if !exists {
            self.with(Engine::count_thread_failure);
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
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        Some(self.0.common.enter()?.engine(work))
    }

    fn block<R>(
        &self,
        until: Deadline,
        mut check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R> {
        let (common, mut backlog) = (&self.0.common, false);
        let outcome = common.block(until, None, |engine| {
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
