use std::mem;
use std::ops::Range;

use super::LookupTable;
use super::pool::Pool;
use crate::entry::Accounts;
use crate::key::CacheKey;
use crate::{Access, Registrar, Request};

struct Null;

impl Registrar for Null {
    type Registration = ();
    type Argument = ();
    type Error = ();

    fn register(&self, _: Range<usize>, _: Access, _: &()) -> Result<(), ()> {
        Ok(())
    }

    fn is_exhausted(&self, _: &()) -> bool {
        false
    }
}

#[test]
fn churn_does_not_grow_the_pool_beyond_its_bound() {
    for (live, slots) in [(16, 16), (33, 16), (1024, 16), (4096, 8), (5000, 8)] {
        let (pool, mut random) = (Pool::<Null>::new(), fastrand::Rng::with_seed(1));
        let mut ids: Vec<_> = (0..live).map(|_| pool.take(random.u64(..)).1).collect();
        for _ in 0..20 * live {
            let fresh = pool.take(random.u64(..)).1;
            pool.give_back(mem::replace(&mut ids[random.usize(..live)], fresh));
        }
        assert!(pool.capacity() < slots * (live + 1), "{} for {live}", pool.capacity());
    }
}

#[test]
fn a_slot_recycled_in_the_middle_of_a_hit_neither_serves_it_nor_counts_it() {
    let (table, accounts) = (LookupTable::new(), Accounts::new(Null));
    let [old, new] = [1, 2].map(|at| Request::new(at, 1, Access::empty()).key().unwrap());
    let insert =
        |key: &CacheKey| table.insert(key, accounts.register(key.span, key.access, &()).unwrap());
    let cached = insert(&old);
    table.remember(&old, &cached);
    let found = table.probe(&old).unwrap().find(&old).unwrap();

    drop(cached);
    let cached = insert(&new);
    assert_eq!(cached.0.0, found.into());
    let used = cached.used();
    assert!(table.acquire(found, &old).is_none());
    assert_eq!(cached.collect_hits(), table.false_hits());
    assert_eq!((cached.others(), cached.used()), (0, used));
}
