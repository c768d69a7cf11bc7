//! What the cache's lock protects.
//!
//! Methods return the guards that they remove, for the caller to drop after unlocking.

use crate::index::{Index, Key, Kind};
use crate::span::Span;
use crate::watch::Log;
use crate::{Guard, Registrar, Stats};

pub(super) struct State<R: Registrar> {
    pub(super) index: Index<Guard<R>>,
    pub(super) counters: Stats,
    /// What has been invalidated since the miss in progress began, if there is one. Its
    /// registration is not in the index yet, and its extent may not even be chosen.
    pub(super) meanwhile: Option<Vec<Span>>,
    /// The first record of the monitor's log that has not been applied.
    cursor: u64,
}

impl<R: Registrar> State<R> {
    pub(super) fn new(cursor: u64) -> Self {
        Self { index: Index::new(), counters: Stats::default(), meanwhile: None, cursor }
    }

    #[inline]
    pub(super) fn hit(&mut self, need: &Key) -> Option<Guard<R>> {
        let guard = self.index.find(need)?;
        self.counters.hits += 1;
        Some(guard.clone())
    }

    #[must_use]
    pub(super) fn invalidate(
        &mut self,
        span: Span,
        chosen: impl Fn(&Key) -> bool,
    ) -> Vec<Guard<R>> {
        if let Some(meanwhile) = &mut self.meanwhile {
            meanwhile.push(span);
        }
        let stale = self.index.remove(span, chosen);
        self.counters.invalidations += stale.len() as u64;
        stale
    }

    /// Applies what the monitor has published since the last call.
    #[must_use]
    #[inline]
    pub(super) fn catch_up(&mut self, log: &Log) -> Vec<Guard<R>> {
        let mut stale = Vec::new();
        let head = log.head();
        while self.cursor < head {
            let (span, next) = match log.read(self.cursor) {
                Some(span) => (span, self.cursor + 1),
                None => {
                    self.counters.overflows += 1;
                    (Span::ALL, head)
                }
            };
            stale.append(&mut self.invalidate(span, |key| key.kind == Kind::Plain));
            self.cursor = next;
        }
        stale
    }

    /// Removes the least recently used registration that no guard holds.
    #[must_use]
    pub(super) fn evict(&mut self) -> Option<Guard<R>> {
        let idle = self.index.evict(|guard| guard.others() == 0)?;
        self.counters.evictions += 1;
        Some(idle)
    }
}
