//! The path of a miss: watching, widening, making room, and registering.

use std::sync::MutexGuard;

use super::Shared;
use crate::buffer::Allocation;
use crate::entry::Entry;
use crate::key::{Key, Kind};
use crate::lock::lock;
use crate::slot::Ref;
use crate::span::Span;
use crate::widen::widen;
use crate::{Access, Config, Error, Guard, Reason, Registrar, Stats};

type Result<T, R> = std::result::Result<T, Error<<R as Registrar>::Error>>;

/// A widened registration may take up one part in this many of `max_bytes`.
const WIDENED_SHARE: usize = 4;

impl<R: Registrar> Shared<R> {
    /// Registers memory that is fit for caching.
    #[cold]
    pub(super) fn miss(
        &self,
        need: Key,
        allocation: Option<Span>,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        let _turn = self.take_turn();
        // The thread whose turn it was may have registered the same memory.
        if let Some(guard) = self.search(&need) {
            return Ok(guard);
        }

        // Listen, watch, then pin: no change can then fall between the pin and its report.
        let key = need.rounded();
        let _listening = Listening::new(self);
        if self.monitor_for(&key).is_some_and(|monitor| !monitor.watch(key.span)) {
            return self.register_uncached(need, Reason::Unwatchable, argument);
        }
        lock(&self.state).counters.misses += 1;
        self.remove_other_ids(key.span, &key);

        // Widening is only an economy, so its failure is no error.
        let widened = self.widen(&key, allocation).and_then(|span| {
            self.remove_other_ids(span, &key);
            self.register(span, key.access, argument).ok()
        });
        let entry = widened.map_or_else(|| self.register(key.span, key.access, argument), Ok)?;
        Ok(self.keep(key, entry))
    }

    /// Registers an owned buffer's memory.
    pub(super) fn adopt(
        &self,
        allocation: Allocation,
        access: Access,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        let key = Key { span: allocation.span(), access, kind: Kind::Owned, id: 0 };
        let _turn = self.take_turn();
        // Whatever is cached at these addresses belongs to memory that has been freed.
        self.invalidate(key.span, |_| true);
        let mut entry = self.register(key.span, access, argument)?;
        entry.details.allocation = Some(allocation);
        self.owned.include(key.span);
        Ok(self.keep(key, entry))
    }

    /// Registers for one look-up. It must be this thread's turn.
    #[cold]
    pub(super) fn register_uncached(
        &self,
        need: Key,
        reason: Reason,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        if let Some(mut state) = self.state() {
            state.counters.misses += 1;
            state.counters.uncached += 1;
            state.counters.unwatchable += u64::from(reason == Reason::Unwatchable);
            state.counters.changing += u64::from(reason == Reason::Changing);
        }
        let mut entry = self.register(need.rounded().span, need.access, argument)?;
        entry.details.uncached = Some(reason);
        Ok(Guard(Ref::unlisted(entry)))
    }

    /// Waits for other threads' misses, then releases what is stale, which makes room.
    pub(super) fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let turn = self.process.is_current().then(|| lock(&self.turn));
        self.reclaim();
        turn
    }

    /// A larger span to register for `key`, if it is a window that shifts.
    fn widen(&self, key: &Key, allocation: Option<Span>) -> Option<Span> {
        let neighbours: Vec<Span> = {
            let state = lock(&self.state);
            let all = state.index.overlapping(key.span).map(|record| record.key);
            let alike = all.filter(|old| old.kind == key.kind && old.access.contains(key.access));
            alike.map(|old| old.span).collect()
        };
        let allocation = allocation.map(|span| Key { span, ..*key }.rounded().span);
        let allocation = allocation.map(|span| if span.covers(key.span) { span } else { key.span });
        let safe = || match self.monitor_for(key) {
            Some(monitor) => monitor.surroundings(key.span),
            None => allocation,
        };
        let wide = widen(key.span, &neighbours, self.config.max_widening, safe)?;
        let wide = wide.intersection(allocation.unwrap_or(wide));
        (wide.len() <= self.config.max_bytes / WIDENED_SHARE).then_some(wide)
    }

    /// Drops the registrations in `span` that a validated `key` shows to be stale.
    fn remove_other_ids(&self, span: Span, key: &Key) {
        let is_stale = |old: &Key| old.kind == key.kind && old.id != key.id;
        self.release(|state| state.remove_stale(span, is_stale));
    }

    /// Caches a new registration, unless its memory was invalidated while it was being made.
    fn keep(&self, key: Key, mut entry: Entry<R>) -> Guard<R> {
        let Some(mut state) = self.state() else {
            entry.details.uncached = Some(Reason::Forked);
            return Guard(Ref::unlisted(entry));
        };
        let key = Key { span: entry.details.span, ..key };
        if state.meanwhile.iter().flatten().any(|gone| gone.overlaps(key.span)) {
            state.counters.invalidations += 1;
            return Guard(Ref::unlisted(entry));
        }
        let (entry, _redundant) = state.index.insert(key, entry, &self.shortcuts);
        drop(state);
        Guard(entry)
    }

    /// Registers `span`, evicting as the limits and the registrar demand.
    fn register(&self, span: Span, access: Access, argument: &R::Argument) -> Result<Entry<R>, R> {
        let len = span.len();
        // A forked child cannot evict what it inherited, so the limits would shut it out for good.
        if self.process.is_current() {
            self.make_room(len)?;
        }
        loop {
            let before = self.ledger.registrations();
            let source = match self.ledger.register(span, access, argument) {
                Ok(entry) => return Ok(entry),
                Err(error) if self.ledger.registrar.is_exhausted(&error) => error,
                Err(error) => return Err(Error::Registrar(error)),
            };
            // A failed attempt can cost as much as pinning, so free its worth before the next.
            let mut freed = 0;
            while freed < len
                && let Some(evicted) = self.evict()
            {
                freed += evicted;
            }
            if freed == 0 && !self.others_made_room(before) {
                let in_use = self.ledger.stats(Stats::default()).bytes;
                return Err(Error::Exhausted { len, in_use, source });
            }
        }
    }

    fn make_room(&self, len: usize) -> Result<(), R> {
        let Config { max_bytes, max_registrations, .. } = self.config;
        let too_long = Error::MaxBytes { len, limit: max_bytes };
        let Some(room) = max_bytes.checked_sub(len) else { return Err(too_long) };
        loop {
            let Stats { bytes, registrations, .. } = self.ledger.stats(Stats::default());
            if bytes <= room && registrations < max_registrations {
                return Ok(());
            }
            if self.evict().is_none() && !self.others_made_room(registrations) {
                let too_many = Error::MaxRegistrations { limit: max_registrations };
                return Err(if bytes > room { too_long } else { too_many });
            }
        }
    }

    /// Releases one idle registration, and returns its length.
    fn evict(&self) -> Option<usize> {
        let mut state = self.state()?;
        let idle = state.index.evict(&self.shortcuts)?;
        state.counters.evictions += 1;
        drop(state);
        Some(idle.key.span.len())
    }
}

/// Has invalidations recorded in `State::meanwhile` for as long as it lives.
struct Listening<'a, R: Registrar>(&'a Shared<R>);

impl<'a, R: Registrar> Listening<'a, R> {
    fn new(shared: &'a Shared<R>) -> Self {
        lock(&shared.state).meanwhile = Some(Vec::new());
        Self(shared)
    }
}

impl<R: Registrar> Drop for Listening<'_, R> {
    fn drop(&mut self) {
        lock(&self.0.state).meanwhile = None;
    }
}
