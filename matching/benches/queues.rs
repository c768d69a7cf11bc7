//! The time to queue and match one message, at each depth.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use matching::{Envelope, Pattern, Posted, Unexpected};

fn envelope(tag: u32) -> Envelope {
    Envelope { context: 0, tag, rank: 1 }
}

fn queues(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("queues");
    for depth in [16, 4096, 262_144_u32] {
        group.throughput(Throughput::Elements(depth.into()));
        for (name, source, flip) in [
            ("in order", Some(1), 0),
            ("reversed", Some(1), depth - 1),
            ("any source, reversed", None, depth - 1),
        ] {
            let pattern = |tag| Pattern::new(0, source, Some(tag));
            let mut posted = Posted::default();
            group.bench_function(BenchmarkId::new(format!("posted, {name}"), depth), |bencher| {
                bencher.iter(|| {
                    (0..depth).for_each(|tag| posted.push(pattern(tag), tag).unwrap());
                    (0..depth).for_each(|tag| _ = black_box(posted.take(envelope(tag ^ flip))));
                });
            });
            let (mut unexpected, mut arrivals) = (Unexpected::default(), 0..);
            let id = BenchmarkId::new(format!("unexpected, {name}"), depth);
            group.bench_function(id, |bencher| {
                bencher.iter(|| {
                    for (tag, arrival) in (0..depth).zip(&mut arrivals) {
                        unexpected.push(envelope(tag), arrival, tag).unwrap();
                    }
                    for tag in 0..depth {
                        let entry = unexpected.find(pattern(tag ^ flip)).unwrap().unwrap();
                        unexpected.unlink(entry);
                        black_box(unexpected.free(entry));
                    }
                });
            });
        }
    }
}

criterion_group!(benches, queues);
criterion_main!(benches);
