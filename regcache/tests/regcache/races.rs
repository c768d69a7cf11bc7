//! The three races that the obvious design loses, against really pinned pages.
//!
//! A round changes the memory once, and then looks up each of its pages. Every race is also run on
//! a cache with invalidation off, which must go stale. Set `RACE_ROUNDS` for a longer run.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{env, io, thread};

use regcache::{Access, Cache, Guard, Registrar, Request};

use crate::alone;
use crate::mock::{EXPLICIT, Mock};
use crate::support::{ANONYMOUS, Area, READ_WRITE, Ring, pages, pointer, reaches, ring, watching};

const PAGES: usize = 32;
/// Look-ups of the changed memory in each round.
const SWEEP: usize = 2 * PAGES;

/// Pins pages, and can hold a look-up up where it releases a stale registration.
struct Device {
    ring: Ring,
    during_deregister: Cell<Option<Box<dyn FnOnce()>>>,
}

impl Device {
    fn new() -> Self {
        Self { ring: ring(), during_deregister: Cell::new(None) }
    }

    fn run_hook(&self) {
        self.during_deregister.take().into_iter().for_each(|hook| hook());
    }
}

impl Registrar for Device {
    type Registration = u16;
    type Argument = ();
    type Error = io::Error;

    fn register(&self, range: Range<usize>, access: Access, _: &()) -> io::Result<u16> {
        self.ring.register(range, access, &())
    }

    fn deregister(&self, slot: u16) {
        self.ring.deregister(slot);
        self.run_hook();
    }

    fn is_exhausted(&self, error: &io::Error) -> bool {
        self.ring.is_exhausted(error)
    }
}

fn get(cache: &Cache<Device>, address: usize, len: usize) -> Guard<Device> {
    cache.get(Request::new(address, len, Access::LOCAL_WRITE)).unwrap()
}

fn is_stale(cache: &Cache<Device>, address: usize, len: usize) -> bool {
    !reaches(&cache.registrar().ring, *get(cache, address, len), address)
}

/// Looks up pages all over `area`, and counts the stale ones.
fn sweep(cache: &Cache<Device>, area: &Area) -> usize {
    // The first look-up registers it all, for the others and for the next round to hit.
    let len = |page| if page == 0 { pages(PAGES) } else { 1 };
    let steps = (0..PAGES).cycle().take(SWEEP);
    steps.filter(|&page| is_stale(cache, area.start + pages(page), len(page))).count()
}

/// Adds up `rounds` rounds, each of which starts `other_thread` on another thread and sees it
/// finish.
fn against_thread(
    rounds: usize,
    other_thread: impl Fn() + Send,
    round: impl Fn(&Sender<()>, &Receiver<()>) -> usize,
) -> usize {
    let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    thread::scope(move |scope| {
        scope.spawn(move || {
            // By now this thread has mapped its arena, so it takes no address that a round frees.
            finish.send(()).unwrap();
            for () in started {
                other_thread();
                finish.send(()).unwrap();
            }
        });
        finished.recv().unwrap();
        (0..rounds).map(|_| round(&start, &finished)).sum()
    })
}

/// The kernel lets `munmap` return once the event is read, which is before it is published.
fn read_but_unpublished(cache: &Cache<Device>, rounds: usize) -> usize {
    let area = Area::new(pages(PAGES));
    let round = |_| {
        area.replace(0, area.len);
        sweep(cache, &area)
    };
    (0..rounds).map(round).sum()
}

/// The address is free for reuse before its event is even queued.
fn reused_during_munmap(cache: &Cache<Device>, rounds: usize) -> usize {
    let area = Area::new(pages(PAGES));
    let unmap = || area.unmap(0, area.len);
    let reuse = || {
        let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: It replaces nothing.
        let mapped = unsafe { libc::mmap(pointer(area.start), area.len, READ_WRITE, flags, -1, 0) };
        mapped.addr() == area.start
    };
    against_thread(rounds, unmap, |start, finished| {
        get(cache, area.start, area.len);
        start.send(()).unwrap();
        while !reuse() {
            thread::yield_now();
        }
        let stale = sweep(cache, &area);
        finished.recv().unwrap();
        stale
    })
}

/// A discard is reported before it drops pages, so a neighbour that widens over them in between
/// pins pages that are about to go.
fn widened_during_discard(cache: &Cache<Device>, rounds: usize) -> usize {
    let (area, invalidated) = (Area::new(pages(PAGES + 48)), Area::new(pages(1)));
    // Inside a cell of the grid, so that widening reaches below it.
    let neighbour = (area.start + pages(PAGES)).next_multiple_of(pages(32)) + pages(4);
    let discard = || area.advise(0, neighbour - area.start, libc::MADV_DONTNEED);
    let witness = Rc::new(watching(Mock::default()));
    against_thread(rounds, discard, |start, finished| {
        // Unmapping makes the pages eligible for widening again.
        area.replace(0, area.len);
        witness.get(area.request(0, 1)).unwrap();
        get(cache, area.start, pages(PAGES));
        get(cache, neighbour, pages(7));
        get(cache, invalidated.start, 1);
        invalidated.replace(0, invalidated.len);

        // The next look-up asks the kernel, is held up releasing `invalidated`, and goes on just as
        // the discard is reported.
        let (start, witness) = (start.clone(), Rc::clone(&witness));
        cache.registrar().during_deregister.set(Some(Box::new(move || {
            start.send(()).unwrap();
            while !witness.registrar().live().is_empty() {
                thread::yield_now();
                witness.reclaim();
            }
        })));
        get(cache, neighbour + pages(1), pages(7));
        cache.registrar().run_hook();
        finished.recv().unwrap();
        usize::from(is_stale(cache, neighbour - 1, 1)) + sweep(cache, &area)
    })
}

fn run(race: fn(&Cache<Device>, usize) -> usize) {
    // A million look-ups over the three races.
    let default = 1_000_000_usize.div_ceil(3 * SWEEP);
    let rounds = env::var("RACE_ROUNDS").map_or(default, |rounds| rounds.parse().unwrap());
    alone(|| {
        let cache = watching(Device::new());
        let stale = race(&cache, rounds);
        let stats = cache.stats();
        eprintln!("{stale} stale; {stats:?}");
        assert_eq!(stale, 0);
        assert!(stats.hits + stats.misses >= (rounds * SWEEP) as u64 && stats.hits > 0);
        assert_ne!(race(&Cache::new(Device::new(), EXPLICIT), 4), 0, "blind to stale hits");
    });
}

#[test]
fn an_event_read_but_not_published_gives_no_stale_hit() {
    run(read_but_unpublished);
}

#[test]
fn an_address_reused_during_munmap_gives_no_stale_hit() {
    run(reused_during_munmap);
}

#[test]
fn widening_beside_a_discard_gives_no_stale_hit() {
    run(widened_during_discard);
}
