//! What the cache's lock protects.
//!
//! Methods return the entries that they remove, for the caller to drop after unlocking.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::index::Index;
use crate::key::{CacheKey, Kind};
use crate::slot::CacheRef;
use crate::span::Span;
use crate::watch::Log;
use crate::{Registrar, Stats};

pub(super) struct State<R: Registrar> {
    pub(super) index: Index<R>,
    pub(super) counters: Stats,
    /// What has been invalidated since the miss in progress began, if there is one. Its
    /// registration is not in the index yet, and its extent may not even be chosen.
    pub(super) invalidated_during_miss: Option<Vec<Span>>,
}

impl<R: Registrar> State<R> {
    pub(super) fn new() -> Self {
        Self { index: Index::new(), counters: Stats::default(), invalidated_during_miss: None }
    }

    /// Removes the `chosen` registrations that overlap `span`, and keeps one that is being made
    /// there from being cached.
    #[must_use]
    pub(super) fn invalidate(
        &mut self,
        span: Span,
        chosen: impl Fn(&CacheKey) -> bool,
    ) -> Vec<CacheRef<R>> {
        if let Some(invalidated_during_miss) = &mut self.invalidated_during_miss {
            invalidated_during_miss.push(span);
        }
        self.remove_stale(span, chosen)
    }

    #[must_use]
    pub(super) fn remove_stale(
        &mut self,
        span: Span,
        chosen: impl Fn(&CacheKey) -> bool,
    ) -> Vec<CacheRef<R>> {
        let stale = self.index.remove(span, chosen);
        self.counters.invalidations += stale.len() as u64;
        stale
    }

    /// Applies the records of `log` from `cursor` on.
    #[must_use]
    pub(super) fn catch_up(&mut self, log: &Log, cursor: &AtomicU64) -> Vec<CacheRef<R>> {
        let mut stale = Vec::new();
        let (mut next, head) = (cursor.load(Relaxed), log.head());
        while next < head {
            let span = log.read(next);
            next = if span.is_some() { next + 1 } else { head };
            self.counters.overflows += u64::from(span.is_none());
            stale.extend(self.invalidate(span.unwrap_or(Span::ALL), |key| key.kind == Kind::Plain));
        }
        // Pairs with the load in `Shared::catch_up`: a thread that sees this finds those entries
        // closed.
        cursor.store(head, Release);
        stale
    }
}
