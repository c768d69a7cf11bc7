//! Running out of room.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use regcache::{Access, Error};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use testkit::watchdog;

use crate::alone;
use crate::mock::{EXPLICIT, Refusal, at, mocked};
use crate::support::{Area, is_fresh, pages, ring, watching};

#[test]
fn the_least_recently_used_idle_registration_is_evicted() {
    let (cache, mock) = mocked(EXPLICIT.max_registrations(3));
    let _held = cache.get(at(1..2)).unwrap();
    for page in [2, 3, 2, 4] {
        cache.get(at(page..page + 1)).unwrap();
    }
    assert_eq!(mock.live(), [1, 2, 4]);
}

#[test]
fn a_limit_that_cannot_be_met_is_named() {
    let (cache, _) = mocked(EXPLICIT.max_bytes(pages(4)).max_registrations(2));
    let _held = [cache.get(at(0..1)).unwrap(), cache.get(at(1..2)).unwrap()];
    assert!(cache.get(at(5..8)).unwrap_err().to_string().contains("max_bytes"));
    assert!(cache.get(at(5..6)).unwrap_err().to_string().contains("max_registrations (2)"));
    let refusal = cache.alloc(1, Access::empty());
    assert!(matches!(refusal, Err(Error::MaxRegistrations { limit: 2, .. })));
}

#[test]
fn a_hopeless_request_evicts_nothing() {
    let (cache, mock) = mocked(EXPLICIT.max_bytes(pages(4)));
    cache.get(at(0..1)).unwrap();
    mock.records().forbidden = Some(pages(9));
    assert!(matches!(cache.get(at(2..7)), Err(Error::MaxBytes { .. })));
    assert!(matches!(cache.get(at(9..10)), Err(Error::Registrar(Refusal::Forbidden))));
    assert_eq!(mock.live(), [1]);
}

#[test]
fn an_exhausted_registrar_gets_room_and_another_try() {
    let (cache, mock) = mocked(EXPLICIT);
    mock.records().capacity = Some(pages(4));
    (0..4).for_each(|page| drop(cache.get(at(page..page + 1)).unwrap()));
    let _held = cache.get(at(8..10)).unwrap();
    assert_eq!(mock.live(), [3, 4, 5]);
    let refusal = cache.get(at(12..15)).unwrap_err();
    assert!(matches!(refusal, Error::Exhausted { in_use, .. } if in_use == pages(2)));
}

#[test]
fn a_miss_waits_for_the_room_that_another_thread_is_making() {
    let _watchdog = watchdog();
    let limits = [EXPLICIT.max_registrations(1), EXPLICIT.max_bytes(pages(1))];
    for (config, capacity) in [(limits[0], None), (limits[1], None), (EXPLICIT, Some(pages(1)))] {
        let (cache, mock) = mocked(config);
        let cache = Arc::new(cache);
        mock.records().capacity = capacity;
        cache.get(at(1..2)).unwrap();
        let (inner, (entered, has_entered)) = (Arc::clone(&cache), mpsc::channel());
        mock.records().during_deregister = Some(Box::new(move || {
            entered.send(()).unwrap();
            // Until the miss has begun, and has had a chance to give up.
            while inner.stats().misses < 2 {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(20));
        }));
        thread::scope(|scope| {
            scope.spawn(|| cache.clear());
            has_entered.recv().unwrap();
            assert_eq!(*cache.get(at(2..3)).unwrap(), 2);
        });
    }
}

#[test]
fn a_release_that_panics_uses_up_no_limit() {
    let _watchdog = watchdog();
    let (cache, mock) = mocked(EXPLICIT.max_registrations(1).max_bytes(pages(1)));
    cache.get(at(1..2)).unwrap();
    mock.records().during_deregister = Some(Box::new(|| panic!("in the registrar")));
    catch_unwind(AssertUnwindSafe(|| cache.clear())).unwrap_err();
    let _held = cache.get(at(2..3)).unwrap();
    cache.get(at(3..4)).unwrap_err();
}

#[test]
fn cycling_through_ten_times_the_pinning_limit_evicts_or_names_it() {
    const LIMIT: usize = 4 << 20;
    const BLOCK: usize = 256 << 10;
    alone(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        let limit = Some(LIMIT as u64);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();

        let (cache, area) = (watching(ring()), Area::new(10 * LIMIT));
        let blocks = (0..area.len).step_by(BLOCK);
        assert!(blocks.clone().all(|offset| is_fresh(&cache, area.start + offset, BLOCK)));
        assert!(cache.stats().bytes <= LIMIT && cache.stats().evictions > 0);

        let held: Result<Vec<_>, _> = blocks.map(|at| cache.get(area.request(at, BLOCK))).collect();
        assert!(held.unwrap_err().to_string().contains("RLIMIT_MEMLOCK"));
    });
}
