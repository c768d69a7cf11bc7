//! Taking stale registrations out of the cache, and releasing them outside its lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use super::Shared;
use super::state::State;
use crate::Registrar;
use crate::key::CacheKey;
use crate::slot::CacheRef;
use crate::span::Span;
use crate::watch::Log;

impl<R: Registrar> Shared<R> {
    pub(crate) fn invalidate(&self, span: Span, chosen: impl Fn(&CacheKey) -> bool) {
        self.release(|state| state.invalidate(span, chosen));
    }

    pub(super) fn reclaim(&self) {
        if let Some(monitor) = self.monitor().filter(|_| self.process.is_current()) {
            monitor.log().wait_for_writer();
            self.catch_up(monitor.log());
        }
    }

    #[inline]
    pub(super) fn catch_up(&self, log: &Log) {
        if self.cursor.load(Acquire) < log.head() {
            self.release(|state| state.catch_up(log, &self.cursor));
        }
    }

    /// Releases what `remove` takes out of the state.
    #[inline(never)]
    pub(super) fn release(&self, remove: impl FnOnce(&mut State<R>) -> Vec<CacheRef<R>>) {
        let Some(mut state) = self.state() else { return };
        let stale = remove(&mut state);
        let _releasing = (!stale.is_empty()).then(|| Releasing::new(&self.releasing));
        drop(state);
        drop(stale);
    }

    /// Waits for the releases under way on other threads, which take up room but can no longer be
    /// evicted. Says whether fewer than `before` registrations are left.
    ///
    /// The caller holds `miss_lock`: nothing is registered meanwhile, so the wait ends.
    pub(super) fn others_made_room(&self, before: usize) -> bool {
        // A forked child has none of the threads that it would wait for.
        if !self.process.is_current() {
            return false;
        }
        while self.releasing.load(Acquire) > 0 {
            thread::yield_now();
        }
        self.accounts.registrations() < before
    }
}

/// Counts one release as under way until it is dropped, even if the registrar panics.
struct Releasing<'a>(&'a AtomicUsize);

impl<'a> Releasing<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        // Pairs with the load in `others_made_room`.
        self.0.fetch_sub(1, Release);
    }
}
