//! What a look-up costs, and what watching costs the application.
//!
//! `ucs_rcache.c` runs the workload of `hit` on UCX.

#[path = "../tests/support/mod.rs"]
mod support;

use std::convert::Infallible;
use std::hint::black_box;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use regcache::{Access, Cache, Config, Policy, Registrar, Request};
use support::{Area, pointer, watching};

const REGION: usize = 16 << 10;
const STRIDE: usize = 2 * REGION;

/// Registers for free, so that only the cache is timed.
struct Null;

impl Registrar for Null {
    type Registration = usize;
    type Argument = ();
    type Error = Infallible;

    fn register(&self, range: Range<usize>, _: Access, _: &()) -> Result<usize, Infallible> {
        Ok(range.start)
    }

    fn is_exhausted(&self, _: &Infallible) -> bool {
        false
    }
}

/// Times a hit and its release, at each of `addresses` in turn.
fn time_hits(c: &mut Criterion, id: (&str, usize), cache: &Cache<Null>, addresses: &[usize]) {
    let get = |address| cache.get(Request::new(address, black_box(REGION), Access::LOCAL_WRITE));
    addresses.iter().for_each(|&address| drop(get(address).unwrap()));
    let misses = cache.stats().misses;
    let mut shuffled = addresses.to_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let mut next = shuffled.iter().copied().cycle();
    c.benchmark_group("hit").bench_function(BenchmarkId::new(id.0, id.1), |b| {
        b.iter(|| *get(next.next().unwrap()).unwrap());
    });
    assert_eq!(cache.stats().misses, misses);
}

fn hit(c: &mut Criterion) {
    for regions in [1, 1_000, 100_000] {
        let area = Area::new(regions * STRIDE);
        let addresses: Vec<_> = (area.start..).step_by(STRIDE).take(regions).collect();
        let explicit = Cache::new(Null, Config::new(Policy::Explicit));
        time_hits(c, ("explicit", regions), &explicit, &addresses);
        time_hits(c, ("watched", regions), &watching(Null), &addresses);
    }
    let cache = watching(Null);
    let buffer = cache.alloc(REGION, Access::LOCAL_WRITE).unwrap();
    time_hits(c, ("owned", 1), &cache, &[buffer.as_ptr().addr()]);
}

/// The system call of a watched hit, with no cache around it.
fn probe(c: &mut Criterion) {
    const UFFDIO_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x06);
    // The kernel looks a descriptor up more slowly once there is a second thread.
    let _monitor = watching(Null);
    let (uffd, mut empty) = (support::userfaultfd(), [0_u64; 3]);
    // SAFETY: The argument has the size in the request, and names no memory.
    let mut probe =
        || unsafe { libc::ioctl(uffd.as_raw_fd(), UFFDIO_WRITEPROTECT, &raw mut empty) };
    c.bench_function("probe", |b| b.iter(&mut probe));
}

/// What a hit saves: pinning and unpinning with io_uring.
fn uncached(c: &mut Criterion) {
    let cache = Cache::new(support::ring(), Config::new(Policy::Uncached));
    for len in [64 << 10, 4 << 20] {
        let area = Area::new(len);
        let pin = || cache.get(area.request(0, len)).unwrap();
        c.bench_function(&format!("uncached/{len}"), |b| b.iter(pin));
    }
}

fn munmap(c: &mut Criterion) {
    let area = Area::new(64 << 10);
    for (name, policy) in [("unwatched", Policy::Uncached), ("watched", Policy::Watch)] {
        let cache = Cache::new(Null, Config::new(policy));
        let once = |_| {
            // SAFETY: The area lends no references.
            unsafe { pointer(area.start).write_bytes(1, area.len) };
            cache.get(area.request(0, area.len)).unwrap();
            let began = Instant::now();
            area.unmap(0, area.len);
            let took = began.elapsed();
            area.replace(0, area.len);
            took
        };
        c.bench_function(&format!("munmap/{name}"), |b| b.iter_custom(|n| (0..n).map(once).sum()));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .nresamples(5000);
    targets = hit, probe, uncached, munmap
}
criterion_main!(benches);
