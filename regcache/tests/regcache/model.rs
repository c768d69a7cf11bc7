//! Holds the cache to a model: a list of registrations, oldest first, searched from end to end.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use regcache::{Access, Guard, Request};

use crate::mock::{EXPLICIT, Mock, mocked};
use crate::support::pages;

const MAX_PAGES: usize = 24;
const MAX_REGISTRATIONS: usize = 8;

#[derive(Clone, Debug)]
struct Region {
    bytes: Range<usize>,
    access: Access,
    id: Option<u64>,
}

impl Region {
    fn serves(&self, need: &Self) -> bool {
        let covers = self.bytes.start <= need.bytes.start && need.bytes.end <= self.bytes.end;
        covers && self.access.contains(need.access) && self.id == need.id
    }

    fn overlaps(&self, bytes: &Range<usize>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end
    }

    fn request(&self) -> Request {
        let request = Request::new(self.bytes.start, self.bytes.len(), self.access);
        self.id.map_or(request, |id| request.id(id))
    }
}

#[derive(Clone, Debug)]
enum Step {
    Get { need: Region, hold: bool },
    Release(usize),
    Invalidate(Range<usize>),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let half = pages(1) / 2;
    let bytes = (0..48_usize, 1..12_usize).prop_map(move |(at, len)| at * half..(at + len) * half);
    let id = prop::option::weighted(0.3, 0..2_u64);
    let need = (bytes.clone(), (0..4_u32).prop_map(Access::from_bits_retain), id)
        .prop_map(|(bytes, access, id)| Region { bytes, access, id });
    let step = prop_oneof![
        8 => (need, prop::bool::weighted(0.3)).prop_map(|(need, hold)| Step::Get { need, hold }),
        2 => any::<usize>().prop_map(Step::Release),
        1 => bytes.prop_map(Step::Invalidate),
    ];
    prop::collection::vec(step, 1..200)
}

#[derive(Default)]
struct Model {
    cached: Vec<(u64, Region)>,
    held: Vec<Guard<Mock>>,
    made: u64,
}

impl Model {
    /// The serial numbers and lengths of everything that should be registered.
    fn live(&self) -> Vec<(u64, usize)> {
        let cached = self.cached.iter().map(|(serial, region)| (*serial, region.bytes.len()));
        let held = self.held.iter().map(|guard| (**guard, guard.range().len()));
        let mut live: Vec<_> = cached.chain(held).collect();
        live.sort_unstable();
        live.dedup();
        live
    }

    /// Any region that serves will do, so this follows the cache's choice, `got`.
    fn get(&mut self, need: &Region, got: Option<u64>) -> Option<u64> {
        if self.cached.iter().any(|(_, region)| region.serves(need)) {
            let chosen =
                |(serial, region): &(u64, Region)| Some(*serial) == got && region.serves(need);
            let at = self.cached.iter().position(chosen).expect("a hit");
            self.cached[at..].rotate_left(1);
            return got;
        }
        let mut new = need.clone();
        match need.id {
            None => {
                let Range { start, end } = need.bytes;
                new.bytes = start - start % pages(1)..end.next_multiple_of(pages(1));
            }
            Some(id) => self.cached.retain(|(_, old)| {
                !(old.overlaps(&need.bytes) && old.id.is_some_and(|old| old != id))
            }),
        }
        while !self.has_room_for(new.bytes.len()) {
            let is_held = |serial| self.held.iter().any(|guard| **guard == serial);
            let idle = self.cached.iter().position(|(serial, _)| !is_held(*serial))?;
            self.cached.remove(idle);
            self.cached.rotate_left(idle);
        }
        self.cached.retain(|(_, old)| !new.serves(old));
        self.made += 1;
        self.cached.push((self.made, new));
        Some(self.made)
    }

    fn has_room_for(&self, len: usize) -> bool {
        let live = self.live();
        let bytes: usize = live.iter().map(|(_, len)| len).sum();
        live.len() < MAX_REGISTRATIONS && bytes + len <= pages(MAX_PAGES)
    }

    fn release(&mut self, which: usize) {
        if let Some(at) = which.checked_rem(self.held.len()) {
            self.held.remove(at);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_cache_matches_the_model(steps in steps()) {
        let config = EXPLICIT.max_bytes(pages(MAX_PAGES)).max_registrations(MAX_REGISTRATIONS);
        let (cache, mock) = mocked(config.max_widening(0));
        let mut model = Model::default();
        for step in steps {
            match step {
                Step::Get { need, hold } => {
                    let guard = cache.get(need.request()).ok();
                    let got = guard.as_deref().copied();
                    prop_assert_eq!(got, model.get(&need, got));
                    model.held.extend(guard.filter(|_| hold));
                }
                Step::Release(which) => model.release(which),
                Step::Invalidate(bytes) => {
                    cache.invalidate(bytes.start, bytes.len());
                    model.cached.retain(|(_, region)| !region.overlaps(&bytes));
                }
            }
            let (serials, lens): (Vec<_>, Vec<_>) = model.live().into_iter().unzip();
            prop_assert_eq!(cache.stats().bytes, lens.iter().sum::<usize>());
            prop_assert_eq!(mock.live(), serials);
        }
    }

    /// Widening changes what is registered, but not what a look-up may return.
    #[test]
    fn a_widened_registration_is_bounded_and_never_outlives_an_invalidation(steps in steps()) {
        let (cache, mock) = mocked(EXPLICIT.max_widening(pages(8)));
        let allocation = pages(3)..pages(27);
        let mut made: Vec<(Region, bool)> = Vec::new();
        for step in steps {
            match step {
                Step::Get { need, hold: within } => {
                    let request = need.request();
                    let request = if within { request.within(allocation.clone()) } else { request };
                    let guard = cache.get(request).unwrap();
                    let region = Region { bytes: guard.range(), access: guard.access(), ..need };
                    if *guard > made.len() as u64 {
                        prop_assert!(region.bytes.len() < need.bytes.len() + pages(16));
                        for (old, valid) in &mut made {
                            let other_id = old.id.zip(need.id).is_some_and(|(a, b)| a != b);
                            *valid &= !(other_id && old.overlaps(&region.bytes));
                        }
                        made.push((region, true));
                    }
                    let (region, valid) = &made[*guard as usize - 1];
                    prop_assert!(*valid && region.serves(&need));
                }
                Step::Release(_) => {}
                Step::Invalidate(bytes) => {
                    cache.invalidate(bytes.start, bytes.len());
                    made.iter_mut().for_each(|(old, valid)| *valid &= !old.overlaps(&bytes));
                }
            }
            prop_assert!(mock.live().iter().all(|&serial| made[serial as usize - 1].1));
        }
    }
}
