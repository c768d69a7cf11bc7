//! Reassembly on its own.

use btl::Kind;
use fastrand::Rng;
use usnic_btl::reassembly::{Buffers, Chunk, Reassembler, Refusal};

use crate::for_seeds;

#[test]
fn a_message_comes_out_exactly_when_it_and_all_before_it_are_covered() {
    for_seeds(200, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (first, mut buffers) = (u32::MAX - 2, Buffers::new(300).unwrap());
        let mut reassembler = Reassembler::new(first, 1 << 20);
        let messages: Vec<_> = (0..6).map(|n| testkit::pattern(n, rng.usize(1..=300))).collect();
        let mut covered: Vec<_> = messages.iter().map(|data| vec![false; data.len()]).collect();
        let mut popped = 0;
        while popped < messages.len() {
            let index = rng.usize(..messages.len());
            let total = messages[index].len();
            let start = rng.usize(..total + 30).saturating_sub(30);
            let range = start..total.min(start + rng.usize(..40));
            covered[index][range.clone()].fill(true);
            let chunk = Chunk {
                message: first.wrapping_add(index as u32),
                kind: Kind(index as u8),
                total: total as u32,
                offset: start as u32,
                data: &messages[index][range],
            };
            reassembler.insert(&mut buffers, chunk).unwrap();
            while let Some(message) = reassembler.pop() {
                assert_eq!(
                    (message.kind(), message.data()),
                    (Kind(popped as u8), &*messages[popped])
                );
                buffers.recycle(message);
                popped += 1;
            }
            assert_eq!(popped, covered.iter().take_while(|bytes| !bytes.contains(&false)).count());
        }
        assert_eq!((reassembler.held(), buffers.in_use()), (0, 0));
    });
}

#[test]
fn no_length_or_number_in_a_chunk_takes_memory_unchecked() {
    let mut buffers = Buffers::new(1000).unwrap();
    let mut reassembler = Reassembler::new(0, 2500);
    let good = Chunk { message: 1, kind: Kind(0), total: 1000, offset: 0, data: &[0; 10] };
    let mut insert = |chunk| reassembler.insert(&mut buffers, chunk);

    assert_eq!(insert(Chunk { total: 1001, ..good }), Err(Refusal::Malformed));
    assert_eq!(insert(Chunk { offset: 991, ..good }), Err(Refusal::Malformed));
    assert_eq!(insert(Chunk { offset: u32::MAX, ..good }), Err(Refusal::Malformed));
    assert_eq!(insert(Chunk { message: 1 << 30, ..good }), Err(Refusal::OutOfWindow));
    assert_eq!(insert(good), Ok(()));
    assert_eq!(insert(Chunk { total: 999, ..good }), Err(Refusal::Malformed));
    assert_eq!(insert(Chunk { kind: Kind(1), ..good }), Err(Refusal::Malformed));
    assert_eq!(insert(Chunk { message: 2, ..good }), Ok(()));
    assert_eq!(insert(Chunk { message: 3, ..good }), Err(Refusal::OutOfWindow));
    assert_eq!(insert(Chunk { message: 0, ..good }), Ok(()), "the oldest always fits");
    assert_eq!(buffers.in_use(), 3);
}
