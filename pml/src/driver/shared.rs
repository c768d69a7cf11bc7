//! Many threads, one lock.
//!
//! Waiters take turns at making progress. When they run out of patience one of them sleeps on the
//! transports, and the rest on a condition variable until that one wakes. Whoever uses the engine
//! meanwhile may have ended someone's wait or spent the transports' promise to wake the sleeper,
//! and so rings its bell.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use btl::Memory;
use rustix::event::{EventfdFlags, eventfd};

use super::background::{Background, Duty};
use super::{Backoff, Driver, Keeper, sleep_on};
use crate::engine::{Deferred, Dropped, Engine, Owner};
use crate::{Deadline, Error, Result};

/// The parameter of a [`Handle`](crate::Handle), which any number of threads may use at once.
#[derive(Clone)]
pub struct Shared(Arc<Users>);

/// Lives as long as a handle, request or message does. The background thread holds only `common`.
struct Users {
    common: Arc<Common>,
    background: Background,
    memory: Option<Arc<dyn Memory>>,
    deferred: Arc<Deferred>,
}

pub(super) struct Common {
    room: Mutex<Room>,
    /// The thread that is inside the engine. It is only ever compared with the reader's own mark,
    /// which no other thread writes, so it needs no ordering.
    inside: AtomicUsize,
    sleeper_woke: Condvar,
    transports: OwnedFd,
    bell: OwnedFd,
    pub(super) duty: Duty,
}

struct Room {
    engine: Box<Engine>,
    sleeper: Sleeper,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Nobody,
    Asleep,
    Roused,
}

/// Tells this thread from all others that are alive.
fn thread_mark() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// The locked room. Leaving it by `drop` rouses the sleeper, then releases what the engine let go.
struct Visit<'a> {
    common: &'a Common,
    room: Option<MutexGuard<'a, Room>>,
}

impl<'a> Visit<'a> {
    fn room(&mut self) -> &mut Room {
        self.room.as_mut().expect("present until the visit ends")
    }

    fn engine<R>(&mut self, work: impl FnOnce(&mut Engine) -> R) -> R {
        self.room().engine.enter(work)
    }

    /// Ends a visit that the sleeper need not know about, keeping the lock.
    fn into_lock(mut self) -> MutexGuard<'a, Room> {
        self.common.inside.store(0, Ordering::Relaxed);
        self.room.take().expect("present until the visit ends")
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let Some(mut room) = self.room.take() else { return };
        self.common.inside.store(0, Ordering::Relaxed);
        if room.sleeper == Sleeper::Asleep {
            room.sleeper = Sleeper::Roused;
            // It fails only when the count is full, and then the bell is ringing.
            let _ = rustix::io::write(&self.common.bell, &1_u64.to_ne_bytes());
        }
        if let Some(owners) = room.engine.take_released() {
            drop(room);
            Owner::release(owners);
        }
    }
}

impl Common {
    /// After a panic inside, the engine has shut itself down, so poison means nothing more.
    fn lock(&self) -> MutexGuard<'_, Room> {
        self.room.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn visit(&self) -> Option<Visit<'_>> {
        let me = thread_mark();
        if self.inside.load(Ordering::Relaxed) == me {
            return None;
        }
        let room = Some(self.lock());
        self.inside.store(me, Ordering::Relaxed);
        Some(Visit { common: self, room })
    }

    /// Has the sleeper, if there is one, look at the engine again.
    pub(super) fn rouse(&self) {
        drop(self.visit());
    }

    /// Looks at the engine without rousing anyone, once no other thread is asleep on the transports.
    pub(super) fn when_awake<R>(&self, look: impl FnOnce(&Engine) -> R) -> R {
        let mut room = self.lock();
        if room.sleeper != Sleeper::Nobody {
            room = self.sleeper_woke.wait(room).unwrap_or_else(PoisonError::into_inner);
        }
        look(&room.engine)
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
            let mut visit = self.visit().ok_or(Error::Reentered)?;
            if let Some(answer) = visit.engine(&mut check) {
                return Ok(answer);
            }
            if until.has_passed() {
                return visit.engine(|engine| engine.attempt(check)).ok_or(Error::TimedOut);
            }
            let sleeper = visit.room().sleeper;
            match sleeper {
                // The first check may have started a connection, which the sleeper must see through.
                _ if std::mem::take(&mut first) => drop(visit),
                Sleeper::Asleep => self.wait_for_sleeper(visit, until),
                Sleeper::Roused if spent => self.wait_for_sleeper(visit, until),
                Sleeper::Nobody if spent => {
                    self.sleep(visit, until);
                    spent = false;
                }
                _ if visit.engine(Engine::progress) => backoff = Backoff::default(),
                _ => {
                    let patience = patience.unwrap_or(visit.room().engine.settings().spin);
                    drop(visit);
                    spent = backoff.is_spent(&patience);
                }
            }
        }
    }

    fn wait_for_sleeper(&self, visit: Visit<'_>, until: Deadline) {
        let room = visit.into_lock();
        match until.left() {
            Some(left) => drop(self.sleeper_woke.wait_timeout(room, left)),
            None => drop(self.sleeper_woke.wait(room)),
        }
    }

    fn sleep(&self, mut visit: Visit<'_>, until: Deadline) {
        let safe = visit.engine(Engine::arm);
        if safe == Deadline::Now {
            drop(visit);
            return thread::yield_now();
        }
        visit.room().sleeper = Sleeper::Asleep;
        drop(visit.into_lock());

        sleep_on([self.transports.as_fd(), self.bell.as_fd()].into_iter(), safe.earlier(until));

        let mut room = self.lock();
        if std::mem::replace(&mut room.sleeper, Sleeper::Nobody) == Sleeper::Roused {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        self.sleeper_woke.notify_all();
    }
}

impl Shared {
    pub(crate) fn new(engine: Box<Engine>) -> Result<Self> {
        let (memory, deferred) = (engine.memory(), engine.deferred());
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let common = Common {
            bell: bell.map_err(|error| Error::setup(btl::Error::os("making an eventfd", error)))?,
            transports: engine.merge_descriptors()?,
            room: Mutex::new(Room { engine, sleeper: Sleeper::Nobody }),
            inside: AtomicUsize::new(0),
            sleeper_woke: Condvar::new(),
            duty: Duty::default(),
        };
        Ok(Self(Arc::new(Users {
            common: Arc::new(common),
            background: Background::default(),
            memory,
            deferred,
        })))
    }

    /// Has the background thread make progress, now that a future waits. Says whether it exists.
    pub(crate) fn serve_futures(&self) -> bool {
        self.0.common.duty.summon();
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
        Some(self.0.common.visit()?.engine(work))
    }

    fn block<R>(
        &self,
        until: Deadline,
        mut check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R> {
        let (common, mut backlog) = (&self.0.common, false);
        let outcome = common.block(until, None, |engine| {
            common.duty.note_poll();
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
        if !self.0.common.duty.is_on_call() {
            self.wake_background();
        }
    }

    fn defer(&self, dropped: Dropped) {
        self.0.deferred.push(dropped);
    }

    fn identity(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl Keeper for Shared {
    fn device_memory(&self) -> Option<&Arc<dyn Memory>> {
        self.0.memory.as_ref()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shared")
    }
}
