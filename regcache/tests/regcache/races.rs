//! The three races that the obvious design loses, against really pinned pages.
//!
//! A round changes the memory once, and then looks up each of its pages. Every race is also run on
//! a blind cache, which must go stale.

use std::sync::mpsc;
use std::thread;

use regcache::Cache;

use crate::alone;
use crate::support::{
    ANONYMOUS, Area, READ_WRITE, Ring, blind, look_up, pages, pointer, reaches, ring, watching,
};

const PAGES: usize = 32;
/// Look-ups of the changed memory in each round.
const SWEEP: usize = 4 * PAGES;

/// Looks up pages all over `area`, and counts the stale ones.
fn sweep(cache: &Cache<Ring>, area: &Area) -> usize {
    let is_stale = |&step: &usize| {
        let address = area.start + pages(step % PAGES);
        // The first look-up registers it all, for the others and for the next round to hit.
        let slot = look_up(cache, address, if step % PAGES == 0 { pages(PAGES) } else { 1 });
        !reaches(cache.registrar(), *slot, address)
    };
    (0..SWEEP).filter(is_stale).count()
}

/// Runs `rounds` rounds, each with the means to start `theirs` on another thread and to ask whether
/// it has finished. A round must see it finish.
fn with_rival(
    rounds: usize,
    theirs: impl Fn() + Send,
    mut round: impl FnMut(&dyn Fn(), &mpsc::Receiver<()>) -> usize,
) -> usize {
    let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            // Allocates this thread's arena and channel state before any address is vacant.
            finish.send(()).unwrap();
            for () in started {
                theirs();
                finish.send(()).unwrap();
            }
        });
        finished.recv().unwrap();
        let start = start;
        (0..rounds).map(|_| round(&|| start.send(()).unwrap(), &finished)).sum()
    })
}

/// The kernel lets `munmap` return once the event is read, which is before it is published.
fn read_but_unpublished(cache: &Cache<Ring>, rounds: usize) -> usize {
    let area = Area::new(pages(PAGES));
    let round = |_| {
        area.replace(0, area.len);
        sweep(cache, &area)
    };
    (0..rounds).map(round).sum()
}

/// The address is free for reuse before its event is even queued.
fn reused_during_munmap(cache: &Cache<Ring>, rounds: usize) -> usize {
    let area = Area::new(pages(PAGES));
    let reuse = || {
        let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: It replaces nothing.
        let mapped = unsafe { libc::mmap(pointer(area.start), area.len, READ_WRITE, flags, -1, 0) };
        mapped.addr() == area.start
    };
    with_rival(
        rounds,
        || area.unmap(0, area.len),
        |start, finished| {
            start();
            while !reuse() {
                thread::yield_now();
            }
            let stale = sweep(cache, &area);
            finished.recv().unwrap();
            // A round that lost the race cached nothing, so leave something for the next to find.
            look_up(cache, area.start, area.len);
            stale
        },
    )
}

/// A discard is reported before it drops pages, so a neighbour that widens over them in between
/// pins pages that are about to go.
fn widened_during_discard(cache: &Cache<Ring>, rounds: usize) -> usize {
    let area = Area::new(pages(PAGES + 8));
    let neighbour = area.start + pages(PAGES);
    let discard = || area.advise(0, pages(PAGES), libc::MADV_DONTNEED);
    with_rival(rounds, discard, |start, finished| {
        // Unmapping makes the pages eligible for widening again.
        area.replace(0, area.len);
        look_up(cache, area.start, pages(PAGES));
        start();
        while finished.try_recv().is_err() {
            cache.invalidate(neighbour + pages(7), 1);
            look_up(cache, neighbour, pages(7));
            look_up(cache, neighbour + pages(1), pages(7));
            thread::yield_now();
        }
        // Only a widened registration can hold the page next to the neighbour at this point.
        let last = neighbour - 1;
        let stale = !reaches(cache.registrar(), *look_up(cache, last, 1), last);
        usize::from(stale) + sweep(cache, &area)
    })
}

fn run(race: fn(&Cache<Ring>, usize) -> usize, rounds: usize) {
    alone(|| {
        assert_ne!(race(&blind(), 4), 0, "the test cannot see a stale hit");
        let cache = watching(ring());
        let stale = race(&cache, rounds);
        let stats = cache.stats();
        eprintln!("{stale} stale; {stats:?}");
        assert_eq!(stale, 0);
        assert!(
            stats.hits + stats.misses >= (rounds * SWEEP) as u64 && stats.hits >= rounds as u64
        );
    });
}

/// Makes a million look-ups over the three races.
const ROUNDS: usize = 1_000_000_usize.div_ceil(3 * SWEEP);

#[test]
fn an_event_read_but_not_published_gives_no_stale_hit() {
    run(read_but_unpublished, ROUNDS);
}

#[test]
fn an_address_reused_during_munmap_gives_no_stale_hit() {
    run(reused_during_munmap, ROUNDS);
}

#[test]
fn widening_beside_a_discard_gives_no_stale_hit() {
    run(widened_during_discard, ROUNDS);
}
