//! Taking and returning 2 KiB, beside the C library's `malloc` and `free`.

use std::hint::black_box;

use criterion::Criterion;
use freelist::{Config, Pool, SizeClasses};

const LEN: usize = 2048;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("take and return 2 KiB");

    // `black_box` makes each pool's state go through memory between the two halves, as it does
    // when a transport takes in one call and returns in another.
    let mut pool = Pool::new(LEN, Config::new()).unwrap();
    group.bench_function("pool", |b| {
        b.iter(|| {
            let item = black_box(&mut pool).take(0u64).unwrap();
            black_box(&mut pool).put(black_box(item));
        });
    });
    group.bench_function("pool, by drop", |b| {
        b.iter(|| drop(black_box(black_box(&mut pool).take(0u64).unwrap())));
    });

    let mut classes = SizeClasses::new(64..=65536, Config::new()).unwrap();
    group.bench_function("size classes", |b| {
        b.iter(|| {
            let item = black_box(&mut classes).take(black_box(LEN), 0u64).unwrap();
            black_box(&mut classes).put(black_box(item));
        });
    });

    group.bench_function("malloc and free", |b| {
        // SAFETY: `free` gets what `malloc` gave, once.
        b.iter(|| unsafe { libc::free(black_box(libc::malloc(black_box(LEN)))) });
    });

    group.finish();
    criterion.final_summary();
}
