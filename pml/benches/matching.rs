//! Matching, through a worker that sends to itself: the time for one message at each queue depth.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use pml::{Any, Pattern, Rank, Tag, Worker};

const ME: Rank = Rank(0);

/// Posts receives under `depth` tags, and then sends to them in the order given.
fn posted(
    worker: &Worker,
    tags: impl Iterator<Item = u32>,
    depth: u32,
    pattern: fn(Tag) -> Pattern,
) {
    let mut buffers = vec![[0_u64]; depth as usize];
    let exchange = worker.scope(|scope| {
        (0..)
            .zip(&mut buffers)
            .for_each(|(tag, buffer)| _ = scope.irecv(pattern(Tag(tag)), buffer));
        tags.into_iter().try_for_each(|tag| worker.send((ME, Tag(tag)), &[0_u64]))
    });
    exchange.unwrap();
}

fn matching(criterion: &mut Criterion) {
    let worker = Worker::join().unwrap();
    let mut group = criterion.benchmark_group("matching");
    for depth in [16, 4096, 262_144] {
        group.throughput(Throughput::Elements(depth.into()));
        let mut case = |name, work: &dyn Fn()| {
            group.bench_function(BenchmarkId::new(name, depth), |bencher| bencher.iter(work));
        };
        case("posted, in order", &|| posted(&worker, 0..depth, depth, |tag| (ME, tag).into()));
        case("posted, reversed", &|| {
            posted(&worker, (0..depth).rev(), depth, |tag| (ME, tag).into())
        });
        case("posted for any source, reversed", &|| {
            posted(&worker, (0..depth).rev(), depth, |tag| (Any, tag).into());
        });
        case("unexpected, reversed", &|| {
            (0..depth).for_each(|tag| worker.send((ME, Tag(tag)), &[0_u64]).unwrap());
            (0..depth).rev().for_each(|tag| _ = worker.recv((ME, Tag(tag)), &mut [0_u64]).unwrap());
        });
    }
}

criterion_group!(benches, matching);
criterion_main!(benches);
