//! Telling the manager how this rank ends, from wherever that becomes known.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::manager::Notices;

/// Speaks to the manager without the [`Client`](crate::Client), which may be locked, or in use by
/// the very code that a signal handler has interrupted.
///
/// Its calls wait for no lock. Under PMI-1 they do not allocate either.
#[derive(Clone)]
pub struct Notifier(Arc<Shared>);

struct Shared {
    notices: Box<dyn Notices>,
    /// The process that joined, as opposed to a forked child of it.
    process: u32,
    announced: AtomicBool,
    finalized: AtomicBool,
}

impl Notifier {
    pub(crate) fn new(notices: Box<dyn Notices>) -> Self {
        let (announced, finalized) = Default::default();
        Self(Arc::new(Shared { notices, process: std::process::id(), announced, finalized }))
    }

    /// Does what [`Client::abort`](crate::Client::abort) does. Returns false if the manager could
    /// not be told, or this rank has finalized.
    pub fn abort(&self, status: i32, message: &str) -> bool {
        self.leaving();
        !self.0.finalized.load(Ordering::Relaxed) && self.0.notices.abort(status, message)
    }

    /// Says that this rank is about to cut its connections, perhaps because of an error that it has
    /// yet to report. Call it before any other rank can notice.
    ///
    /// If other ranks then fail, `tagwire run` lets this one finish and takes its failure for the
    /// cause. Other managers are told nothing. An abort and a call of `exit` say it by themselves.
    pub fn leaving(&self) {
        let Shared { notices, process, announced, finalized } = &*self.0;
        if *process == std::process::id()
            && !finalized.load(Ordering::Relaxed)
            && !announced.swap(true, Ordering::Relaxed)
        {
            notices.leaving(std::thread::panicking());
        }
    }

    pub(crate) fn set_finalized(&self) {
        self.0.finalized.store(true, Ordering::Relaxed);
    }

    /// Has `exit` call [`leaving`](Self::leaving). A process joins once, so one slot is enough.
    pub(crate) fn announce_exit(&self) {
        static JOINED: OnceLock<Weak<Shared>> = OnceLock::new();
        extern "C" fn at_exit() {
            if let Some(shared) = JOINED.get().and_then(Weak::upgrade) {
                Notifier(shared).leaving();
            }
        }
        if JOINED.set(Arc::downgrade(&self.0)).is_ok() {
            // SAFETY: the handler uses only a static, and the C library runs and forgets it if this
            // code is unloaded. If it cannot be registered, the manager just hears of the exit
            // later.
            unsafe { libc::atexit(at_exit) };
        }
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}
