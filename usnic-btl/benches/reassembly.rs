//! Reassembly of one message from chunks of an Ethernet frame's worth, in three orders.

use std::hint::black_box;

use btl::Kind;
use criterion::{BenchmarkId, Criterion, Throughput};
use usnic_btl::reassembly::{Buffers, Chunk, Reassembler};

const CHUNK: usize = 1412;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("reassembly");
    for total in [8_u32, 8 << 10, 64 << 10] {
        let data = vec![7; total as usize];
        let forward: Vec<(u32, &[u8])> = (0..).step_by(CHUNK).zip(data.chunks(CHUNK)).collect();
        let backward = forward.iter().copied().rev().collect();
        let mut shuffled = forward.clone();
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        let orders = [("in order", forward), ("reversed", backward), ("shuffled", shuffled)];

        group.throughput(Throughput::Bytes(total.into()));
        for (name, chunks) in orders.iter().take(if data.len() > CHUNK { 3 } else { 1 }) {
            let mut buffers = Buffers::new(total).unwrap();
            let (mut reassembler, mut message) = (Reassembler::new(0, 1 << 20), 0_u32);
            group.bench_function(BenchmarkId::new(*name, total), |bencher| {
                bencher.iter(|| {
                    for &(offset, data) in black_box(chunks) {
                        let chunk = Chunk { message, kind: Kind(0), total, offset, data };
                        reassembler.insert(&mut buffers, chunk).unwrap();
                    }
                    buffers.recycle(black_box(reassembler.pop().unwrap()));
                    message = message.wrapping_add(1);
                });
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
