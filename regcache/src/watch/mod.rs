//! Learning from the kernel that memory has been unmapped or discarded.
//!
//! Mappings are registered with a userfaultfd for write-protection faults, but never protected, so
//! the only effect is that `munmap`, `mremap` and `madvise` wait until their event has been read.
//! One thread reads the events into a [`Log`], from which every cache catches up as it is used.

mod discards;
mod log;
mod maps;
mod self_test;
mod sys;
mod uffd;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{io, thread};

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::Errno;

use self::discards::Discards;
pub(crate) use self::log::Log;
use self::maps::Maps;
use self::uffd::{Event, Uffd};
use crate::Reason;
use crate::fork::PerProcess;
use crate::span::Span;

/// The process's one watcher: a mapping can belong to only one userfaultfd.
///
/// It lasts as long as the process, since watched mappings would hang without it.
pub(crate) struct Monitor {
    uffd: Uffd,
    maps: Maps,
    log: Log,
    discards: Discards,
    running: AtomicBool,
}

impl Monitor {
    /// The monitor of this process, started on first use.
    pub(crate) fn get() -> Result<&'static Self, Reason> {
        /// A forked child needs its own, since inherited descriptors act on the parent's memory.
        static MONITOR: PerProcess<Result<Arc<Monitor>, Reason>> = PerProcess::new();

        MONITOR.get_or_init(Self::start).as_deref().map_err(|&reason| reason)
    }

    fn start() -> Result<Arc<Self>, Reason> {
        let maps = Maps::open().map_err(failed("opening /proc/self/maps"))?;
        if maps::shows_valgrind().map_err(failed("reading /proc/self/maps"))? {
            return Err(Reason::Valgrind);
        }
        let monitor = Arc::new(Self {
            uffd: self_test::run(Uffd::open()?, &maps)?,
            maps,
            log: Log::new(),
            discards: Discards::new(),
            running: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&monitor);
        spawn(move || theirs.run())?;
        // A starting thread frees memory. It must be past that before anything is watched.
        while !monitor.running.load(Acquire) {
            thread::yield_now();
        }
        Ok(monitor)
    }

    /// The monitor thread. Whoever waits for it may hold any lock, the allocator's included, so it
    /// takes none and never allocates or frees.
    fn run(&self) {
        self.running.store(true, Release);
        // Only a descriptor closed behind our back ends this, and then every `check_drained` fails
        // too.
        while self.uffd.wait(None) != Err(Errno::BADF) {
            self.log.write(|publish| {
                self.uffd.read::<16>(|event| {
                    self.discards.note(event);
                    let (Event::Unmapped(span) | Event::Moved(span) | Event::Discarding(span)) =
                        event;
                    publish(span);
                });
            });
        }
    }

    #[inline]
    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    /// On success, the log holds every change that began before this call.
    ///
    /// The order matters. The first step shows that every event has been read, even one whose
    /// address another thread has already mapped again; the second waits for them to be published.
    #[inline]
    pub(crate) fn synchronize(&self) -> Result<(), Reason> {
        self.uffd.check_drained()?;
        self.log.wait_for_writer();
        Ok(())
    }

    /// Watches the mappings under `pages`, and says whether all their changes will be reported.
    ///
    /// Mappings are watched whole. Watching a part would split them, which uses up
    /// `vm.max_map_count` and makes the application's own `mremap` fail.
    pub(crate) fn watch(&self, pages: Span) -> bool {
        let mut whole = pages;
        let mut next = pages.start;
        while next < pages.end {
            let Some(mapping) = self.maps.private_anonymous(next) else { return false };
            whole = whole.hull(mapping);
            next = mapping.end;
        }
        self.uffd.watch(whole).is_ok()
    }

    /// The memory around watched `pages` that can be pinned with them without going stale unseen.
    pub(crate) fn surroundings(&self, pages: Span) -> Option<Span> {
        // Asked after watching, since a mapping is then known to be watched from end to end.
        let first = self.maps.private_anonymous(pages.start)?;
        let last = self.maps.private_anonymous(pages.end - 1)?;
        Some(self.discards.exclude(first.hull(last), pages))
    }
}

/// Starts a thread with every signal blocked: a handler might unmap watched memory.
fn spawn(work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>, Reason> {
    let before = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(failed("pthread_sigmask"))?;
    let thread = thread::Builder::new().name("regcache".into()).spawn(work);
    // This cannot fail where the same call has just succeeded.
    let _ = before.thread_set_mask();
    thread.map_err(failed("starting a thread"))
}

fn failed<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> Reason {
    move |error| Reason::Unavailable {
        call,
        errno: error.into().raw_os_error().unwrap_or(Errno::IO.raw_os_error()),
    }
}
