//! The cached registrations, by address and by age.
//!
//! Registrations may overlap. They are sorted into classes of one kind and one set of rights, and
//! within a class none lies inside another. A class ordered by start is therefore ordered by end
//! too, and only the last one that starts at or before an address can cover a range from there.

use std::collections::BTreeMap;

use crate::Access;
use crate::span::Span;

/// What keeps a registration from going stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It belongs to a `Buffer`.
    Owned,
    /// The kernel or the caller invalidates it.
    Plain,
    /// Look-ups compare its id.
    Validated,
}

/// What a registration offers, or what a look-up needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    pub(crate) span: Span,
    pub(crate) access: Access,
    pub(crate) kind: Kind,
    /// Zero unless `kind` is `Validated`.
    pub(crate) id: u64,
}

impl Key {
    #[inline]
    fn serves(&self, need: &Self) -> bool {
        self.span.covers(need.span) && self.id == need.id && need.accepts(self.kind, self.access)
    }

    #[inline]
    fn accepts(&self, kind: Kind, access: Access) -> bool {
        access.contains(self.access)
            && (kind == self.kind || (kind, self.kind) == (Kind::Owned, Kind::Plain))
    }
}

struct Slot<T> {
    key: Key,
    /// The clock at the last use.
    used: u64,
    /// This slot's place in `Index::ages`, which a hit leaves to lag behind `used`.
    queued: u64,
    value: T,
}

struct Class {
    kind: Kind,
    access: Access,
    by_start: BTreeMap<usize, u32>,
}

pub(crate) struct Index<T> {
    slots: Vec<Option<Slot<T>>>,
    vacant: Vec<u32>,
    classes: Vec<Class>,
    /// The slot that last served an address with this hash. Hints are checked, never invalidated.
    /// The length is a power of two.
    hints: Vec<u32>,
    ages: BTreeMap<u64, u32>,
    clock: u64,
}

/// Keeps collisions, which cost a tree search, rare.
const HINTS_PER_SLOT: usize = 8;

impl<T> Index<T> {
    pub(crate) fn new() -> Self {
        Self {
            slots: Vec::new(),
            vacant: Vec::new(),
            classes: Vec::new(),
            hints: vec![0; 256],
            ages: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Finds a value that serves `need`, and marks it used.
    #[inline]
    pub(crate) fn find(&mut self, need: &Key) -> Option<&T> {
        let hint = self.hint_for(need);
        let mut at = self.hints[hint];
        if !matches!(self.slots.get(at as usize), Some(Some(slot)) if slot.key.serves(need)) {
            at = self.search(*need)?;
            self.hints[hint] = at;
        }
        self.clock += 1;
        let slot = self.slots[at as usize].as_mut()?;
        slot.used = self.clock;
        Some(&slot.value)
    }

    /// Fibonacci hashing, which spreads evenly spaced buffers evenly.
    #[inline]
    fn hint_for(&self, need: &Key) -> usize {
        /// Addresses this close are likely to be served by one registration.
        const NEAR_BITS: u32 = 12;
        let place = (need.span.start as u64 >> NEAR_BITS) ^ (u64::from(need.access.bits()) << 48);
        (place.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.hints.len().trailing_zeros()))
            as usize
    }

    #[inline(never)]
    fn search(&self, need: Key) -> Option<u32> {
        let classes = self.classes.iter().filter(|class| need.accepts(class.kind, class.access));
        classes
            .filter_map(|class| class.by_start.range(..=need.span.start).next_back())
            .map(|(_, &at)| at)
            .find(|&at| self.slot(at).key.serves(&need))
    }

    /// Adds `value`, and returns those that it makes redundant. Nothing may serve `key` already.
    pub(crate) fn insert(&mut self, key: Key, value: T) -> Vec<T> {
        let redundant = self.remove(key.span, |old| old.kind == key.kind && key.serves(old));

        self.clock += 1;
        let at = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            u32::try_from(self.slots.len() - 1).expect("fewer than 2^32 registrations")
        });
        self.slots[at as usize] = Some(Slot { key, used: self.clock, queued: self.clock, value });
        self.ages.insert(self.clock, at);
        self.class(&key).insert(key.span.start, at);
        if self.hints.len() < HINTS_PER_SLOT * self.slots.len() {
            self.hints = vec![0; 2 * self.hints.len()];
        }
        redundant
    }

    /// Removes the values that overlap `span` and are `chosen`.
    pub(crate) fn remove(&mut self, span: Span, chosen: impl Fn(&Key) -> bool) -> Vec<T> {
        let slots: Vec<u32> =
            self.touching(span).filter(|&at| chosen(&self.slot(at).key)).collect();
        slots.into_iter().map(|at| self.take(at)).collect()
    }

    /// Removes the least recently used value that is `idle`. Those passed over count as used now.
    pub(crate) fn evict(&mut self, idle: impl Fn(&T) -> bool) -> Option<T> {
        let began = self.clock;
        loop {
            let oldest = self.ages.first_entry().filter(|oldest| *oldest.key() <= began)?;
            let at = *oldest.get();
            let slot = self.slots[at as usize].as_mut().expect("a queued slot is full");
            if slot.used == slot.queued {
                if idle(&slot.value) {
                    return Some(self.take(at));
                }
                self.clock += 1;
                slot.used = self.clock;
            }
            oldest.remove();
            slot.queued = slot.used;
            self.ages.insert(slot.queued, at);
        }
    }

    /// Everything that overlaps `span`, in no particular order.
    pub(crate) fn overlapping(&self, span: Span) -> impl Iterator<Item = (&Key, &T)> {
        self.touching(span).map(|at| self.slot(at)).map(|slot| (&slot.key, &slot.value))
    }

    fn touching(&self, span: Span) -> impl Iterator<Item = u32> {
        self.classes.iter().flat_map(move |class| {
            let backward = class.by_start.range(..span.end).rev().map(|(_, &at)| at);
            backward.take_while(move |&at| self.slot(at).key.span.overlaps(span))
        })
    }

    fn slot(&self, at: u32) -> &Slot<T> {
        self.slots[at as usize].as_ref().expect("an indexed slot is full")
    }

    fn take(&mut self, at: u32) -> T {
        let slot = self.slots[at as usize].take().expect("an indexed slot is full");
        self.ages.remove(&slot.queued);
        self.class(&slot.key).remove(&slot.key.span.start);
        self.vacant.push(at);
        slot.value
    }

    fn class(&mut self, &Key { kind, access, .. }: &Key) -> &mut BTreeMap<usize, u32> {
        let found = self.classes.iter().position(|c| (c.kind, c.access) == (kind, access));
        let at = found.unwrap_or_else(|| {
            self.classes.push(Class { kind, access, by_start: BTreeMap::new() });
            self.classes.len() - 1
        });
        &mut self.classes[at].by_start
    }
}
