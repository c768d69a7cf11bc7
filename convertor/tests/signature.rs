//! Signatures, beside plain lists of their scalars.

use convertor::{Error, Scalar, Signature};
use fastrand::Rng;

#[derive(Debug, Clone, Copy, PartialEq)]
struct Bytes(usize);

impl Scalar for Bytes {
    fn size(self) -> usize {
        self.0
    }
}

fn random(rng: &mut Rng, depth: u32) -> (Signature<Bytes>, Vec<Bytes>) {
    if depth == 0 {
        let scalar = Bytes(1 << rng.u32(..3));
        return (Signature::of(scalar), vec![scalar]);
    }
    let parts = [random(rng, depth - 1), random(rng, depth / 2)];
    let fields: Vec<_> =
        (0..rng.usize(..5)).map(|_| (rng.usize(..3), &parts[rng.usize(..2)])).collect();
    let list: Vec<_> = fields.iter().flat_map(|(count, part)| part.1.repeat(*count)).collect();
    let one = Signature::structure(fields.iter().map(|(count, part)| (*count, &part.0))).unwrap();
    let count = [0, 1, 1, 1, 2][rng.usize(..5)];
    (one.repeated(count).unwrap(), list.repeat(count))
}

#[test]
fn signatures_agree_with_their_lists() {
    for seed in 0..2000 {
        println!("seed {seed}");
        let (signature, list) = random(&mut Rng::with_seed(seed), seed as u32 % 5);
        let runs = signature.runs().flat_map(|(scalar, count)| vec![scalar; count]);
        assert_eq!(runs.collect::<Vec<_>>(), list);

        let mut len = 0;
        for (before, Bytes(size)) in list.repeat(2).into_iter().enumerate() {
            assert_eq!(signature.scalars_in(len), Some(before));
            assert_eq!(signature.len_of(before), Some(len));
            assert!((1..size).all(|inside| signature.scalars_in(len + inside).is_none()));
            len += size;
        }
        assert_eq!(2 * signature.size(), len);
        if list.is_empty() {
            assert_eq!([0, 1].map(|len| signature.scalars_in(len)), [Some(0), None]);
            assert_eq!([0, 1].map(|count| signature.len_of(count)), [Some(0), None]);
        }
    }
}

#[test]
fn a_signature_beyond_the_address_space_is_an_error() {
    let (byte, word) = (Signature::of(Bytes(1)), Signature::of(Bytes(8)));
    assert_eq!(word.repeated(1 << 60).err(), Some(Error::TooLarge));
    let too_long = Signature::structure([(1 << 59, &word), (1 << 62, &byte)]);
    assert_eq!(too_long.err(), Some(Error::TooLarge));
    assert_eq!(word.len_of(1 << 60), None);
}

#[test]
fn a_signature_of_any_depth_fits_a_small_stack() {
    const DEPTH: usize = 50_000;
    let work = || {
        let scalars = [1, 2].map(|size| Signature::of(Bytes(size)));
        let wrap = |inner, level| Signature::structure([(1, &inner), (1, &scalars[level % 2])]);
        let signature = (1..DEPTH).try_fold(scalars[0].clone(), wrap).unwrap();
        assert!(format!("{signature:?}").len() < 1000);
        assert_eq!((signature.runs().count(), signature.scalars_in(4)), (DEPTH, Some(3)));
    };
    std::thread::Builder::new().stack_size(32 << 10).spawn(work).unwrap().join().unwrap();
}
