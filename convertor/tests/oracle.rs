//! Random layouts, beside type maps that list every byte as the MPI standard defines them.

use convertor::{Distribution, Error, Layout, Pieces, View};
use fastrand::Rng;

/// A type map, worked out the slow way.
#[derive(Clone, Default)]
struct Map {
    /// The displacement of each byte, in message order.
    bytes: Vec<isize>,
    /// The lower and upper bound of each resized part.
    markers: Vec<(isize, isize)>,
    /// Where the padding ends of each part that `hvector` or `hindexed` placed.
    padding: Vec<isize>,
    align: isize,
}

impl Map {
    fn true_bounds(&self) -> (isize, isize) {
        let (low, high) = (self.bytes.iter().min(), self.bytes.iter().max());
        (low.map_or(0, |&low| low), high.map_or(0, |high| high + 1))
    }

    /// The lower bound and the extent.
    fn bounds(&self) -> (isize, isize) {
        let (lows, highs): (Vec<_>, Vec<_>) = self.markers.iter().copied().unzip();
        if let (Some(&low), Some(&high)) = (lows.iter().min(), highs.iter().max()) {
            return (low, high - low);
        }
        let (low, high) = self.true_bounds();
        let high = self.padding.iter().copied().fold(high, isize::max);
        (low, (high - low..).find(|extent| extent % self.align.max(1) == 0).unwrap())
    }

    fn with_padding(&self) -> Self {
        let (low, extent) = Self { markers: Vec::new(), ..self.clone() }.bounds();
        let padding = self.bytes.first().map(|_| low + extent).into_iter().collect();
        Self { padding, ..self.clone() }
    }

    /// Appends `count` consecutive elements of `part`, from `at` bytes on.
    fn add(&mut self, at: isize, count: usize, part: &Self) {
        let extent = part.bounds().1;
        for origin in (0..count as isize).map(|element| at + element * extent) {
            self.bytes.extend(part.bytes.iter().map(|byte| origin + byte));
            self.markers.extend(part.markers.iter().map(|it| (origin + it.0, origin + it.1)));
            self.padding.extend(part.padding.iter().map(|end| origin + end));
            self.align = self.align.max(part.align);
        }
    }
}

fn scalar<T>() -> (Layout, Map) {
    let bytes = (0..size_of::<T>() as isize).collect();
    (Layout::of::<T>(), Map { bytes, align: align_of::<T>() as isize, ..Map::default() })
}

fn random(rng: &mut Rng, depth: u32) -> (Layout, Map) {
    if depth == 0 {
        return [scalar::<u8>, scalar::<[u8; 3]>, scalar::<u32>, scalar::<f64>][rng.usize(..4)]();
    }
    let (old, part) = random(rng, depth - 1);
    let (extent, mut map) = (part.bounds().1, Map::default());
    let layout = match rng.u8(..9) {
        _ if part.bytes.len() > 400 || part.markers.len() > 400 => return (old, part),
        0 => {
            let count = rng.usize(..5);
            map.add(0, count, &part);
            old.contiguous(count)
        }
        1 => {
            let (count, block, stride) = (rng.usize(1..6), rng.usize(1..4), rng.isize(-3..6));
            (0..count as isize).for_each(|n| map.add(n * stride * extent, block, &part));
            old.vector(count, block, stride)
        }
        2 => {
            let blocks: Vec<_> =
                (0..rng.usize(..40)).map(|_| (rng.isize(-4..9), rng.usize(..3))).collect();
            blocks.iter().for_each(|&(at, len)| map.add(at * extent, len, &part));
            old.indexed(blocks)
        }
        3 => {
            let fields = [(old, part), random(rng, depth / 2), random(rng, 0)];
            Layout::structure(fields.map(|(layout, part)| {
                let (at, count) = (rng.isize(-20..60), rng.usize(..3));
                map.add(at, count, &part);
                (at, count, layout)
            }))
        }
        4 => {
            let (low, extent) = (rng.isize(-9..9), rng.isize(-9..30));
            map = Map { markers: vec![(low, low + extent)], ..part };
            old.resized(low, extent)
        }
        5 => {
            let (count, block, stride) = (rng.usize(..5), rng.usize(..4), rng.isize(-30..60));
            (0..count as isize).for_each(|n| map.add(n * stride, block, &part.with_padding()));
            old.hvector(count, block, stride)
        }
        6 => {
            let blocks: Vec<_> =
                (0..rng.usize(..40)).map(|_| (rng.isize(-40..90), rng.usize(..3))).collect();
            blocks.iter().for_each(|&(at, len)| map.add(at, len, &part.with_padding()));
            old.hindexed(blocks)
        }
        7 => {
            let [rows, columns] = [(); 2].map(|()| {
                let (len, block, processes) = (rng.usize(..9), rng.usize(1..5), rng.usize(1..4));
                Distribution { len, block, processes, process: rng.usize(..processes) }
            });
            let own = |of: Distribution| {
                (0..of.len).filter(move |at| at / of.block % of.processes == of.process)
            };
            for at in own(rows).flat_map(|row| own(columns).map(move |at| row * columns.len + at)) {
                map.add(at as isize * extent, 1, &part);
            }
            map.markers = vec![(0, (rows.len * columns.len) as isize * extent)];
            old.darray([rows, columns])
        }
        _ => {
            let [(height, rows), (width, columns)] = [(); 2].map(|()| {
                let (start, len) = (rng.usize(..2), rng.usize(1..4));
                (start + len + rng.usize(..2), start..start + len)
            });
            for row in rows.clone() {
                map.add((row * width + columns.start) as isize * extent, columns.len(), &part);
            }
            map.markers = vec![(0, (height * width) as isize * extent)];
            old.subarray([(height, rows), (width, columns)])
        }
    };
    (layout.unwrap(), map)
}

/// Cuts a message of `len` bytes at random, and shuffles the fragments.
fn fragments(rng: &mut Rng, len: usize) -> Vec<std::ops::Range<usize>> {
    let mut cuts: Vec<_> = (0..rng.usize(..8)).map(|_| rng.usize(..=len)).chain([0, len]).collect();
    cuts.sort_unstable();
    let mut ranges: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    rng.shuffle(&mut ranges);
    ranges
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| rng.u8(..)).collect()
}

/// Checks that views of `len` bytes move exactly the bytes at `positions`, in that order.
fn check(rng: &mut Rng, len: usize, positions: &[usize], view: impl Fn(Vec<u8>) -> View<Vec<u8>>) {
    let (source, mut expected) = (noise(rng, len), noise(rng, len));
    let (from, mut to) = (view(source.clone()), view(expected.clone()));
    assert_eq!(from.packed_len(), positions.len());
    for range in fragments(rng, positions.len()) {
        let mut packed = vec![0; range.len()];
        from.pack(range.start, &mut packed).unwrap();
        to.unpack(range.start, &packed).unwrap();
        for (&at, byte) in positions[range].iter().zip(packed) {
            assert_eq!(byte, source[at]);
            expected[at] = byte;
        }
    }
    assert!(to.into_inner() == expected);
}

#[test]
fn layouts_agree_with_their_type_maps() {
    for seed in 0..3000 {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (layout, map) = random(rng, seed as u32 % 8);
        let (low, high) = map.true_bounds();
        assert_eq!((layout.lower_bound(), layout.extent()), map.bounds());
        assert_eq!(layout.true_bounds(), low..high);

        let len = (high - low) as usize;
        if len > 1 << 15 {
            continue;
        }
        let moved = |by: isize| Layout::structure([(by - low, 1, &layout)]).unwrap();
        let positions: Vec<_> = map.bytes.iter().map(|at| (at - low) as usize).collect();
        check(rng, len, &positions, |slice| View::new(slice, &moved(0)).unwrap());
        for by in [-1, 1] {
            let refused = View::new(vec![0_u8; len], &moved(by)).err();
            let outside = Error::OutsideSlice { start: by, end: len as isize + by, len };
            assert_eq!(refused, (len > 0).then_some(outside));
        }
    }
}

#[test]
fn strided_blocks_of_every_length_may_be_cut_anywhere() {
    let rng = &mut Rng::with_seed(1);
    for (block, count) in (1..300).flat_map(|block| [(block, 1), (block, 9)]) {
        for step in [0, block, block + 3] {
            let starts = (0..count).map(|n| 2 + n * step);
            let positions: Vec<_> = starts.flat_map(|start| start..start + block).collect();
            let len = 2 + (count - 1) * step + block;
            let view = |slice| View::strided(slice, 2..2 + block, step, count);
            check(rng, len, &positions, |slice| view(slice).unwrap());
            assert!(view(vec![0; len - 1]).is_err());
        }
    }
}

#[test]
fn pieces_are_their_slices_in_order() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..500 {
        let lens: Vec<_> = (0..rng.usize(..6)).map(|_| rng.usize(..5)).collect();
        let slices: Vec<_> = lens.iter().map(|&len| noise(rng, len)).collect();
        let (from, message) = (Pieces::new(slices.clone()), slices.concat());
        let mut to = Pieces::new(lens.iter().map(|&len| vec![0_u8; len]));
        for range in fragments(rng, message.len()) {
            let mut packed = vec![0; range.len()];
            from.pack(range.start, &mut packed).unwrap();
            to.unpack(range.start, &packed).unwrap();
            assert_eq!(packed, message[range]);
        }
        assert!(from.pack(message.len(), &mut [0]).is_err());
        assert_eq!(to.into_inner(), slices);
    }
}
