//! Everything after the first search: asking the kernel, making room, and registering.

use std::sync::MutexGuard;

use super::{Shared, Source, lock};
use crate::buffer::Allocation;
use crate::entry::Entry;
use crate::index::{Key, Kind};
use crate::span::Span;
use crate::watch::Monitor;
use crate::widen::widen;
use crate::{Access, Config, Error, Guard, Reason, Registrar, Stats};

type Result<T, R> = std::result::Result<T, Error<<R as Registrar>::Error>>;

/// A widened registration may take up one part in this many of `max_bytes`.
const WIDENED_SHARE: usize = 4;

impl<R: Registrar> Shared<R> {
    /// Serves `need`. `monitor` is given if it is for memory to be watched.
    #[inline(never)]
    pub(super) fn get_slowly(
        &self,
        need: Key,
        monitor: Option<&Monitor>,
        allocation: Option<Span>,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        let uncached = match (self.source, monitor) {
            _ if !self.process.is_current() => Some(Reason::Forked),
            (_, Some(monitor)) => monitor.synchronize().err(),
            (Source::None(reason), _) if reason == Reason::Configured => Some(reason),
            (Source::None(reason), _) if need.kind == Kind::Plain => Some(reason),
            _ => None,
        };
        if let (Some(monitor), None) = (monitor, uncached) {
            let mut state = lock(&self.state);
            let _stale = state.catch_up(monitor.log());
            let hit = state.hit(&need);
            drop(state);
            if let Some(guard) = hit {
                return Ok(guard);
            }
        }
        self.miss(need, monitor, uncached, allocation, argument)
    }

    #[cold]
    fn miss(
        &self,
        need: Key,
        monitor: Option<&Monitor>,
        uncached: Option<Reason>,
        allocation: Option<Span>,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        let round = |span: Span| if need.kind == Kind::Plain { span.pages() } else { span };
        let key = Key { span: round(need.span), ..need };
        let _turn = self.take_turn();
        if let Some(reason) = uncached {
            return self.register_uncached(&key, reason, argument);
        }
        // The thread whose turn it was may have registered the same memory.
        if let Some(guard) = lock(&self.state).hit(&need) {
            return Ok(guard);
        }
        self.remove_other_ids(&key);

        // Listen, watch, then pin: no change can then fall between the pin and its report.
        let _listening = Listening::new(self);
        if monitor.is_some_and(|monitor| !monitor.watch(key.span)) {
            return self.register_uncached(&key, Reason::Unwatchable, argument);
        }
        let neighbours: Vec<Span> = {
            let mut state = lock(&self.state);
            state.counters.misses += 1;
            let all = state.index.overlapping(key.span).map(|(old, _)| old);
            let alike = all.filter(|old| old.kind == key.kind && old.access.contains(key.access));
            alike.map(|old| old.span).collect()
        };
        let allocation = allocation.map(round);
        let safe = || match monitor {
            Some(monitor) => monitor.surroundings(key.span),
            None => allocation,
        };
        // Widening is only an economy, so its failure is no error.
        let widened = widen(key.span, &neighbours, self.config.max_widening, safe)
            .map(|wide| wide.intersection(allocation.unwrap_or(wide)).hull(key.span))
            .filter(|wide| wide.len() <= self.config.max_bytes / WIDENED_SHARE)
            .and_then(|span| {
                self.remove_other_ids(&Key { span, ..key });
                self.register(span, key.access, argument).ok()
            });
        let entry = widened.map_or_else(|| self.register(key.span, key.access, argument), Ok)?;
        Ok(self.keep(key, Guard::new(entry)))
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
        let mut entry = self.register(key.span, access, argument)?;
        entry.allocation = Some(allocation);
        Ok(self.keep(key, Guard::new(entry)))
    }

    /// Waits for other threads' misses, then releases what is stale, which makes room.
    fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let turn = self.process.is_current().then(|| lock(&self.turn));
        self.reclaim();
        turn
    }

    /// Drops the registrations that a validated `key` shows to be stale.
    fn remove_other_ids(&self, &Key { span, kind, id, .. }: &Key) {
        let mut state = lock(&self.state);
        let stale = state.index.remove(span, |old| old.kind == kind && old.id != id);
        state.counters.invalidations += stale.len() as u64;
        drop(state);
    }

    /// Caches a new registration, unless its memory was invalidated while it was being made.
    fn keep(&self, key: Key, guard: Guard<R>) -> Guard<R> {
        let Some(mut state) = self.state() else { return guard };
        let span = guard.span();
        if state.meanwhile.iter().flatten().any(|gone| gone.overlaps(span)) {
            state.counters.invalidations += 1;
        } else {
            let _redundant = state.index.insert(Key { span, ..key }, guard.clone());
            drop(state);
        }
        guard
    }

    fn register_uncached(
        &self,
        key: &Key,
        reason: Reason,
        argument: &R::Argument,
    ) -> Result<Guard<R>, R> {
        if let Some(mut state) = self.state() {
            state.counters.misses += 1;
            state.counters.uncached += 1;
            state.counters.unwatchable += u64::from(reason == Reason::Unwatchable);
            state.counters.changing += u64::from(reason == Reason::Changing);
        }
        let mut entry = self.register(key.span, key.access, argument)?;
        entry.uncached = Some(reason);
        Ok(Guard::new(entry))
    }

    /// Registers `span`, evicting as the limits and the registrar demand.
    fn register(&self, span: Span, access: Access, argument: &R::Argument) -> Result<Entry<R>, R> {
        let len = span.len();
        // A forked child cannot evict what it inherited, so the limits would shut it out for good.
        if self.process.is_current() {
            self.make_room(len)?;
        }
        loop {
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
            if freed == 0 {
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
            if self.evict().is_none() {
                let too_many = Error::MaxRegistrations { limit: max_registrations };
                return Err(if bytes > room { too_long } else { too_many });
            }
        }
    }

    /// Releases one idle registration, and returns its length.
    fn evict(&self) -> Option<usize> {
        let idle = self.state()?.evict()?;
        Some(idle.span().len())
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
