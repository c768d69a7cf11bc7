//! Packing and unpacking 64 KiB in fragments of 8 KiB, for each kind of layout.

use std::hint::black_box;

use convertor::{Error, Layout, View};
use criterion::{Criterion, Throughput};

const LEN: usize = 64 << 10;
const FRAGMENT: usize = 8 << 10;

fn main() -> Result<(), Error> {
    let (word, words) = (Layout::of::<u64>(), LEN / 8);
    let record = Layout::structure([(0, 1, Layout::of::<u32>()), (8, 3, Layout::of::<u32>())])?;
    let irregular = (0..words as isize / 2).map(|block| (4 * block + block % 2, 2));
    let layouts = [
        ("plain copy", word.contiguous(words)?),
        ("vector of 8 bytes", word.vector(words, 1, 2)?),
        ("vector of 1 KiB", word.vector(words / 128, 128, 256)?),
        ("indexed of 16 bytes", word.indexed(irregular)?),
        ("struct of 4 and 12 bytes", record.contiguous(LEN / 16)?),
        ("subarray of 128 bytes", word.subarray([(34, 1..33), (18, 1..17), (18, 1..17)])?),
    ];

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("64 KiB");
    group.throughput(Throughput::Bytes(LEN as u64));
    let mut fragment = vec![0; FRAGMENT];
    for (name, layout) in layouts {
        let mut view = View::new(vec![1_u64; 2 * words], &layout)?;
        let offsets = || (0..LEN).step_by(FRAGMENT);
        group.bench_function(format!("pack {name}"), |b| {
            b.iter(|| offsets().for_each(|at| view.pack(at, black_box(&mut fragment)).unwrap()));
        });
        group.bench_function(format!("unpack {name}"), |b| {
            b.iter(|| offsets().for_each(|at| view.unpack(at, black_box(&fragment)).unwrap()));
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
