//! Each model races one lock-free look-up against what the cache does under its lock.

use std::ops::Range;
use std::rc::Rc;

use loom::thread::{self, JoinHandle};

use crate::entry::{Entry, Memory};
use crate::key::{CacheKey, Kind};
use crate::slot::reference::CacheRef;
use crate::slot::table::LookupTable;
use crate::span::Span;
use crate::{Access, Registrar};

/// Two addresses in one page, which therefore hash to the same slot.
const OLD: usize = 1;
const NEW: usize = 2;

/// Only names the types: the models make their entries themselves.
struct Unused;

impl Registrar for Unused {
    type Registration = ();
    type Argument = ();
    type Error = ();

    fn register(&self, _: Range<usize>, _: Access, _: &()) -> Result<(), ()> {
        unreachable!()
    }

    fn is_exhausted(&self, _: &()) -> bool {
        unreachable!()
    }
}

type Table = Rc<LookupTable<Unused>>;

fn key(address: usize) -> CacheKey {
    CacheKey {
        span: Span::saturating(address, 1),
        access: Access::empty(),
        kind: Kind::Plain,
        id: 0,
    }
}

fn insert(table: &Table, memory: &Memory, address: usize) -> CacheRef<Unused> {
    table.insert(&key(address), Entry::new(memory, address))
}

/// A table with an entry for `OLD`. Its first chunk is made here, before any thread starts, because
/// loom cannot see the `OnceLock` that publishes a chunk.
fn table_with_entry() -> (Table, Memory, CacheRef<Unused>) {
    let (table, memory) = (Rc::new(LookupTable::new()), Memory::default());
    let cached = insert(&table, &memory, OLD);
    (table, memory, cached)
}

/// Looks `address` up on another thread, uses the entry if there is one, and says whether it hit.
fn look_up(table: &Table, address: usize) -> JoinHandle<bool> {
    let table = Rc::clone(table);
    thread::spawn(move || {
        let hit = table.take(&key(address));
        hit.inspect(|entry| assert_eq!(entry.address(), Some(address))).is_some()
    })
}

pub(crate) fn a_hit_sees_the_whole_of_a_new_entry() {
    let (table, _, _neighbour) = table_with_entry();
    let reader = look_up(&table, NEW);
    let cached = insert(&table, &Memory::default(), NEW);
    let hit = reader.join().unwrap();
    assert_eq!(cached.collect_hits() - table.false_hits(), hit.into());
}

pub(crate) fn a_hit_through_a_bucket_sees_the_whole_of_a_new_entry() {
    /// The two slots that its hash points to are taken by then.
    const THIRD: usize = 3;
    let (table, _, _first) = table_with_entry();
    let _second = insert(&table, &Memory::default(), NEW);
    let reader = look_up(&table, THIRD);
    let cached = insert(&table, &Memory::default(), THIRD);
    table.remember(&key(THIRD), &cached);
    let hit = reader.join().unwrap();
    assert_eq!(cached.collect_hits() - table.false_hits(), hit.into());
}

pub(crate) fn an_entry_is_evicted_only_when_idle_and_released_after_its_last_use() {
    let (table, memory, cached) = table_with_entry();
    let reader = look_up(&table, OLD);
    if cached.close_if_idle() {
        drop(cached);
        assert_eq!(memory.get(), None, "an entry in use was evicted");
    }
    reader.join().unwrap();
}

pub(crate) fn an_invalidated_entry_is_released_once_by_its_last_holder() {
    let (table, memory, cached) = table_with_entry();
    let reader = look_up(&table, OLD);
    drop(cached);
    assert!(table.take(&key(OLD)).is_none(), "an invalidated entry was found");
    reader.join().unwrap();
    assert_eq!(memory.get(), None, "never released");
}

pub(crate) fn a_recycled_slot_never_serves_its_old_key() {
    let (table, memory, old) = table_with_entry();
    let reader = look_up(&table, OLD);
    let new = old.close_if_idle().then(|| {
        drop(old);
        insert(&table, &memory, NEW)
    });
    reader.join().unwrap();
    if let Some(new) = new {
        assert_eq!((new.collect_hits(), new.others()), (table.false_hits(), 0));
    }
}

pub(crate) fn an_entry_is_relocated_only_when_idle() {
    /// With the first entry, these are more than the pool's first chunk takes.
    const OTHERS: usize = 32;
    let (table, memory, mut cached) = table_with_entry();
    // The look-up has found the old chunk by the time the pool outgrows it.
    let probe = table.probe(&key(OLD)).unwrap();
    let other = |page| insert(&table, &Memory::default(), page << 12);
    let _others: Vec<_> = (1..=OTHERS).map(other).collect();

    let mover = Rc::clone(&table);
    let mover = thread::spawn(move || {
        mover.relocate(&key(OLD), &mut cached);
        // Only a relocated entry is where its hash now points.
        if mover.may_serve(&key(OLD)) {
            drop(cached);
            return None;
        }
        Some(cached)
    });
    if let Some(entry) = probe.take(&key(OLD)) {
        assert_eq!(entry.address(), Some(OLD));
    }
    drop(mover.join().unwrap());
    assert_eq!(memory.get(), None, "never released");
}
