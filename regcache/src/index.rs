//! The cached registrations, by address and by age.
//!
//! Registrations may overlap. They are sorted into classes of one kind and one set of rights, and
//! within a class none lies inside another. A class ordered by start is therefore ordered by end
//! too, and only the last one that starts at or before an address can cover a range from there.

use std::collections::{BTreeMap, BTreeSet};

use crate::Registrar;
use crate::entry::Entry;
use crate::key::Key;
use crate::slot::{Listing, Ref, Shortcuts};
use crate::span::Span;

/// A class and a start, which identify a record.
type Place = (u64, usize);

pub(crate) struct Record<R: Registrar> {
    pub(crate) key: Key,
    pub(crate) listing: Listing<R>,
    /// This record's time in `Index::ages`, which hits leave to lag behind its last use.
    queued: u64,
}

pub(crate) struct Index<R: Registrar> {
    classes: BTreeMap<u64, BTreeMap<usize, Record<R>>>,
    ages: BTreeSet<(u64, Place)>,
    /// All hits but those that listings still hold.
    hits: u64,
}

impl<R: Registrar> Index<R> {
    pub(crate) fn new() -> Self {
        Self { classes: BTreeMap::new(), ages: BTreeSet::new(), hits: 0 }
    }

    /// Finds an entry that serves `need`, counts the hit, and leaves a shortcut for the next.
    pub(crate) fn find(&mut self, need: &Key, shortcuts: &Shortcuts<R>) -> Option<Ref<R>> {
        let fitting = self.classes.iter_mut().filter(|&(&class, _)| need.accepts_class(class));
        let (_, Record { key, listing, .. }) = fitting
            .filter_map(|(_, records)| records.range_mut(..=need.span.start).next_back())
            .find(|(_, record)| record.key.serves(need))?;
        shortcuts.rehouse(key, listing);
        self.hits += 1 + listing.collect_hits();
        shortcuts.touch(listing);
        shortcuts.remember(need, listing);
        Some(listing.share())
    }

    /// Adds `entry`, and returns it with those that it makes redundant.
    /// Nothing of its kind may serve `key` already.
    pub(crate) fn insert(
        &mut self,
        key: Key,
        entry: Entry<R>,
        shortcuts: &Shortcuts<R>,
    ) -> (Ref<R>, Vec<Listing<R>>) {
        let redundant = self.remove(key.span, |old| old.kind == key.kind && key.serves(old));
        let listing = shortcuts.list(&key, entry);
        let (shared, queued) = (listing.share(), listing.used());
        self.ages.insert((queued, (key.class(), key.span.start)));
        let records = self.classes.entry(key.class()).or_default();
        records.insert(key.span.start, Record { key, listing, queued });
        (shared, redundant)
    }

    /// Removes the entries that overlap `span` and are `chosen`.
    pub(crate) fn remove(&mut self, span: Span, chosen: impl Fn(&Key) -> bool) -> Vec<Listing<R>> {
        let keys = self.overlapping(span).map(|record| &record.key).filter(|key| chosen(key));
        let places: Vec<Place> = keys.map(|key| (key.class(), key.span.start)).collect();
        places.into_iter().filter_map(|place| self.take(place)).map(|old| old.listing).collect()
    }

    /// Removes the least recently used record that is idle. Those passed over count as used now.
    pub(crate) fn evict(&mut self, shortcuts: &Shortcuts<R>) -> Option<Record<R>> {
        let mut busy = Vec::new();
        // Other threads' hits could keep every record lagging for ever.
        let mut patience = self.ages.len();
        let mut idle = None;
        while idle.is_none()
            && let Some((queued, place)) = self.ages.pop_first()
        {
            let Record { listing, .. } = self.record(place);
            if listing.used() != queued && patience > 0 {
                patience -= 1;
                self.enqueue(place);
            } else if listing.close_if_idle() {
                idle = self.take(place);
            } else {
                shortcuts.touch(listing);
                busy.push(place);
            }
        }
        busy.into_iter().for_each(|place| self.enqueue(place));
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
        let held: u64 = self.overlapping(Span::ALL).map(|all| all.listing.collect_hits()).sum();
        self.hits += held;
        self.hits
    }

    fn enqueue(&mut self, place: Place) {
        let record = self.record(place);
        record.queued = record.listing.used();
        let queued = record.queued;
        self.ages.insert((queued, place));
    }

    fn record(&mut self, (class, start): Place) -> &mut Record<R> {
        let record = self.classes.get_mut(&class).and_then(|records| records.get_mut(&start));
        record.expect("every queued place has a record")
    }

    fn take(&mut self, place @ (class, start): Place) -> Option<Record<R>> {
        let record = self.classes.get_mut(&class)?.remove(&start)?;
        self.ages.remove(&(record.queued, place));
        record.listing.close();
        self.hits += record.listing.collect_hits();
        Some(record)
    }
}
