//! The cached registrations, by address and by age.
//!
//! Registrations may overlap. They are sorted into classes of one kind and one set of rights, and
//! within a class none lies inside another. A class ordered by start is therefore ordered by end
//! too, and only the last one that starts at or before an address can cover a range from there.

use std::collections::{BTreeMap, BTreeSet};

use crate::Registrar;
use crate::entry::Entry;
use crate::key::CacheKey;
use crate::slot::{CacheRef, LookupTable, Ref};
use crate::span::Span;

/// A class and a start, which identify a record.
type RecordId = (u64, usize);

pub(crate) struct Record<R: Registrar> {
    pub(crate) key: CacheKey,
    pub(crate) cached: CacheRef<R>,
    /// The time under which this record is filed in `Index::ages`. Hits take no lock and so do not
    /// update it: it may be older than the last use.
    queued: u64,
}

pub(crate) struct Index<R: Registrar> {
    classes: BTreeMap<u64, BTreeMap<usize, Record<R>>>,
    ages: BTreeSet<(u64, RecordId)>,
    /// All hits except those that are still counted in the slots.
    hits: u64,
}

impl<R: Registrar> Index<R> {
    pub(crate) fn new() -> Self {
        Self { classes: BTreeMap::new(), ages: BTreeSet::new(), hits: 0 }
    }

    /// Finds an entry that serves `need`, counts the hit, and records it in the look-up table for
    /// next time.
    pub(crate) fn find(&mut self, need: &CacheKey, table: &LookupTable<R>) -> Option<Ref<R>> {
        let fitting = self.classes.iter_mut().filter(|&(&class, _)| need.accepts_class(class));
        let (_, Record { key, cached, .. }) = fitting
            .filter_map(|(_, records)| records.range_mut(..=need.span.start).next_back())
            .find(|(_, record)| record.key.serves(need))?;
        table.relocate(key, cached);
        self.hits += 1 + cached.collect_hits();
        table.touch(cached);
        table.remember(need, cached);
        Some(cached.share())
    }

    /// Adds `entry`, and returns it with those that it makes redundant.
    /// Nothing of its kind may serve `key` already.
    pub(crate) fn insert(
        &mut self,
        key: CacheKey,
        entry: Entry<R>,
        table: &LookupTable<R>,
    ) -> (Ref<R>, Vec<CacheRef<R>>) {
        let redundant = self.remove(key.span, |old| old.kind == key.kind && key.serves(old));
        let cached = table.insert(&key, entry);
        let (shared, queued) = (cached.share(), cached.used());
        self.ages.insert((queued, (key.class(), key.span.start)));
        let records = self.classes.entry(key.class()).or_default();
        records.insert(key.span.start, Record { key, cached, queued });
        (shared, redundant)
    }

    /// Removes the entries that overlap `span` and are `chosen`.
    pub(crate) fn remove(
        &mut self,
        span: Span,
        chosen: impl Fn(&CacheKey) -> bool,
    ) -> Vec<CacheRef<R>> {
        let keys = self.overlapping(span).map(|record| &record.key).filter(|key| chosen(key));
        let ids: Vec<RecordId> = keys.map(|key| (key.class(), key.span.start)).collect();
        ids.into_iter().filter_map(|id| self.take(id)).map(|old| old.cached).collect()
    }

    /// Removes the least recently used record that is idle. Those passed over count as used now.
    pub(crate) fn evict(&mut self, table: &LookupTable<R>) -> Option<Record<R>> {
        let mut busy = Vec::new();
        // Other threads' hits could make us requeue records for ever, so the number is bounded.
        let mut requeues_left = self.ages.len();
        let mut idle = None;
        while idle.is_none()
            && let Some((queued, id)) = self.ages.pop_first()
        {
            let Record { cached, .. } = self.record(id);
            if cached.used() != queued && requeues_left > 0 {
                requeues_left -= 1;
                self.enqueue(id);
            } else if cached.close_if_idle() {
                idle = self.take(id);
            } else {
                table.touch(cached);
                busy.push(id);
            }
        }
        busy.into_iter().for_each(|id| self.enqueue(id));
        idle
    }

    /// Everything that overlaps `span`, in no particular order.
    pub(crate) fn overlapping(&self, span: Span) -> impl Iterator<Item = &Record<R>> {
        self.classes.values().flat_map(move |records| {
            let backward = records.range(..span.end).rev().map(|(_, record)| record);
            backward.take_while(move |record| record.key.span.overlaps(span))
        })
    }

    /// All hits so far. This visits every record.
    pub(crate) fn hits(&mut self) -> u64 {
        let held: u64 = self.overlapping(Span::ALL).map(|all| all.cached.collect_hits()).sum();
        self.hits += held;
        self.hits
    }

    fn enqueue(&mut self, id: RecordId) {
        let record = self.record(id);
        record.queued = record.cached.used();
        let queued = record.queued;
        self.ages.insert((queued, id));
    }

    fn record(&mut self, (class, start): RecordId) -> &mut Record<R> {
        let record = self.classes.get_mut(&class).and_then(|records| records.get_mut(&start));
        record.expect("every queued id has a record")
    }

    fn take(&mut self, id @ (class, start): RecordId) -> Option<Record<R>> {
        let record = self.classes.get_mut(&class)?.remove(&start)?;
        self.ages.remove(&(record.queued, id));
        record.cached.close();
        self.hits += record.cached.collect_hits();
        Some(record)
    }
}
