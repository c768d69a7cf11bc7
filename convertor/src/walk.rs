//! Finding the rows that hold any range of a message's bytes.

use crate::address::Address;
use crate::row::Row;
use crate::shape::{Elements, Entry, Form, MAX_RECURSION, Shape};

impl Shape {
    /// The address of the message's first byte, unless it is empty.
    #[inline]
    pub fn first(&self) -> Option<usize> {
        let (mut shape, mut origin) = (self, Address(0));
        // Most messages are one run, and the first test saves them a call.
        while !shape.is_run()
            && let Some(child) = shape.child_at(origin, 0)
        {
            (shape, origin) = (child.shape, child.origin);
        }
        (self.len > 0).then(|| shape.start(origin).0)
    }

    /// Where a run starts, or the first block of an indexed shape of runs.
    fn start(&self, origin: Address) -> Address {
        match self.node.as_ref().map(|node| &node.form) {
            Some(Form::Indexed(entries, _)) => origin.offset(self.at).offset(entries[0].at),
            _ => origin.offset(self.at),
        }
    }

    /// Visits the rows that hold the message's `len` bytes at `offset`, which are all within it.
    #[inline]
    pub(crate) fn rows(
        &self,
        origin: Address,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(Row),
    ) {
        assert!(offset <= self.len && len <= self.len - offset, "the message is too short");
        match self.depth() {
            _ if len == 0 => {}
            ..=MAX_RECURSION => self.walk(origin, offset, len, &mut visit),
            _ => self.walk_deep(origin, offset, len, &mut visit),
        }
    }

    /// Descends without recursion, as far as the subtrees that are shallow enough for it.
    #[inline(never)]
    fn walk_deep(&self, origin: Address, offset: usize, len: usize, visit: &mut impl FnMut(Row)) {
        let mut pending = vec![(Position { shape: self, origin, offset }, len)];
        while let Some((Position { shape, origin, offset }, len)) = pending.pop() {
            let is_deep = shape.depth() > MAX_RECURSION;
            let Some(child) = is_deep.then(|| shape.child_at(origin, offset)).flatten() else {
                shape.walk(origin, offset, len, visit);
                continue;
            };
            let taken = len.min(child.shape.len - child.offset);
            if taken < len {
                pending.push((Position { shape, origin, offset: offset + taken }, len - taken));
            }
            pending.push((child, taken));
        }
    }

    /// The byte at `offset` as a position in the child that holds it, if this shape has children.
    fn child_at(&self, origin: Address, offset: usize) -> Option<Position<'_>> {
        let origin = origin.offset(self.at);
        Some(match &self.node.as_ref()?.form {
            Form::Repeat(elements) => elements.position(origin, offset),
            Form::List(parts) => {
                let (index, offset) = find_part(parts, offset);
                Position { shape: &parts[index].1, origin, offset }
            }
            Form::Indexed(entries, elements) => {
                let (index, start) = find_entry(entries, offset);
                elements.as_ref()?.position(origin.offset(entries[index].at), offset - start)
            }
        })
    }

    /// Only the first part of a fragment is entered in its middle, so only that costs a search.
    fn walk(&self, origin: Address, offset: usize, mut left: usize, visit: &mut impl FnMut(Row)) {
        let origin = origin.offset(self.at);
        match self.node.as_ref().map(|node| &node.form) {
            None => visit(Row::single(origin.offset(offset as isize), left)),
            Some(Form::Repeat(elements)) => elements.walk(origin, offset, left, visit),
            Some(Form::List(parts)) => {
                let (mut index, mut skip) = find_part(parts, offset);
                while left > 0 {
                    left -= parts[index].1.enter(origin, skip, left, visit);
                    (index, skip) = (index + 1, 0);
                }
            }
            Some(Form::Indexed(entries, elements)) => {
                let blocks = blocks(entries, origin, offset, left);
                match elements {
                    Some(elements) => elements.walk_blocks(blocks, visit),
                    None => walk_runs(blocks, visit),
                }
            }
        }
    }

    /// Walks up to `most` bytes, and says how many. A run costs no call.
    #[inline(always)]
    fn enter(
        &self,
        origin: Address,
        skip: usize,
        most: usize,
        visit: &mut impl FnMut(Row),
    ) -> usize {
        let len = (self.len - skip).min(most);
        match self.node {
            None => visit(Row::single(origin.offset(self.at.wrapping_add_unsigned(skip)), len)),
            Some(_) => self.walk(origin, skip, len, visit),
        }
        len
    }
}

/// A byte of a shape whose positions count from `origin`.
struct Position<'a> {
    shape: &'a Shape,
    origin: Address,
    offset: usize,
}

impl Elements {
    fn position(&self, origin: Address, offset: usize) -> Position<'_> {
        let (index, offset) = self.find(offset);
        let origin = origin.offset(self.stride.wrapping_mul(index as isize));
        Position { shape: &self.each, origin, offset }
    }

    /// The number of the element that holds `offset`, and the offset within it.
    #[inline(always)]
    fn find(&self, offset: usize) -> (usize, usize) {
        if offset == 0 { (0, 0) } else { (offset / self.each.len, offset % self.each.len) }
    }

    #[inline(never)]
    fn walk_blocks(&self, blocks: impl Blocks, visit: &mut impl FnMut(Row)) {
        for (start, skip, len) in blocks {
            if skip + len <= self.each.len {
                self.each.enter(start, skip, len, visit);
            } else {
                self.walk(start, skip, len, visit);
            }
        }
    }

    /// Visits the rows of `left` bytes at `offset`. The element is shallow enough for recursion.
    #[inline(always)]
    pub(crate) fn walk(
        &self,
        origin: Address,
        offset: usize,
        mut left: usize,
        visit: &mut impl FnMut(Row),
    ) {
        let (each, stride) = (&self.each, self.stride);
        let (mut index, mut skip) = self.find(offset);
        while left > 0 {
            let origin = origin.offset(stride.wrapping_mul(index as isize));
            if each.is_run() && skip == 0 && left > each.len {
                let (len, count) = (each.len, left / each.len);
                visit(Row { start: origin.offset(each.at), len, count, stride });
                (index, left) = (index + count, left % len);
            } else {
                left -= each.enter(origin, skip, left, visit);
                (index, skip) = (index + 1, 0);
            }
        }
    }
}

#[inline(never)]
fn walk_runs(blocks: impl Blocks, visit: &mut impl FnMut(Row)) {
    for (start, skip, len) in blocks {
        visit(Row::single(start.offset(skip as isize), len));
    }
}

/// For each block of a fragment: where it starts, how many bytes to skip, and how many to take.
trait Blocks: Iterator<Item = (Address, usize, usize)> {}

impl<I: Iterator<Item = (Address, usize, usize)>> Blocks for I {}

/// The blocks that hold `len` bytes at `offset`.
#[inline(always)]
fn blocks(entries: &[Entry], origin: Address, mut offset: usize, len: usize) -> impl Blocks {
    let ((first, mut start), limit) = (find_entry(entries, offset), offset + len);
    entries[first..].iter().map_while(move |&Entry { at, end }| {
        let end = limit.min(end as usize);
        let block = (offset < limit).then(|| (origin.offset(at), offset - start, end - offset));
        (start, offset) = (end, end);
        block
    })
}

/// The number of the entry that holds `offset`, and the offset at which that entry starts.
#[inline(always)]
fn find_entry(entries: &[Entry], offset: usize) -> (usize, usize) {
    let index =
        if offset == 0 { 0 } else { entries.partition_point(|entry| entry.end as usize <= offset) };
    (index, index.checked_sub(1).map_or(0, |before| entries[before].end as usize))
}

/// The number of the part that holds `offset`, and the offset within it.
#[inline(always)]
fn find_part(parts: &[(usize, Shape)], offset: usize) -> (usize, usize) {
    if offset == 0 {
        return (0, 0);
    }
    let index = parts.partition_point(|(end, _)| *end <= offset);
    (index, offset - (parts[index].0 - parts[index].1.len))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::join::Joiner;

    /// A shape, and the position of each of its bytes worked out the slow way.
    type Known = (Shape, Vec<isize>);

    fn copies(bytes: &[isize], at: isize, count: isize, stride: isize) -> Vec<isize> {
        let starts = (0..count).map(|copy| at + copy * stride);
        starts.flat_map(|start| bytes.iter().map(move |byte| start + byte)).collect()
    }

    fn joined(parts: Vec<Known>) -> Known {
        let (shapes, bytes): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        (Shape::joined(shapes).unwrap(), bytes.concat())
    }

    fn runs() -> impl Strategy<Value = Known> {
        (-8..8_isize, 0..5_isize)
            .prop_map(|(at, len)| (Shape::run(at as usize, len as usize), (at..at + len).collect()))
    }

    /// Stretches of blocks, each of one element and stride, and long enough at times to be compact.
    fn indexed(elements: impl Strategy<Value = Known>) -> impl Strategy<Value = Known> {
        let blocks = prop::collection::vec((-9..9_isize, 0..3_isize), 0..40);
        prop::collection::vec((elements, -2..5_isize, blocks), 1..3).prop_map(|stretches| {
            let (mut joiner, mut all) = (Joiner::default(), Vec::new());
            for ((each, bytes), stride, blocks) in stretches {
                for (at, count) in blocks.into_iter().take(2000 / (bytes.len() + 1)) {
                    joiner.push(at, count as usize, stride, &each).unwrap();
                    all.extend(copies(&bytes, at, count, stride));
                }
            }
            (joiner.finish().unwrap(), all)
        })
    }

    fn shapes() -> impl Strategy<Value = Known> {
        // Many levels around a shape make it too deep for recursion, and so whatever holds it.
        let deep = (runs(), prop::collection::vec((runs(), any::<bool>()), 0..20));
        let deep = deep.prop_map(|(core, levels)| {
            levels.into_iter().fold(core, |inner, (run, before)| {
                joined(if before { vec![run, inner] } else { vec![inner, run] })
            })
        });
        prop_oneof![3 => runs(), 1 => deep].prop_recursive(4, 32, 4, |inner| {
            let repeat = (inner.clone(), 0..4_isize, -6..6_isize, -4..4_isize).prop_map(
                |((shape, bytes), count, stride, by)| {
                    let shape = shape.repeated(count as usize, stride).unwrap().shifted(by);
                    (shape, copies(&bytes, by, count, stride))
                },
            );
            let list = prop::collection::vec(inner.clone(), 0..4).prop_map(joined);
            prop_oneof![repeat, list, indexed(inner)]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn a_message_may_be_cut_anywhere((shape, expected) in shapes(), piece in 1..40_usize) {
            let mut seen = Vec::new();
            for offset in (0..shape.len).step_by(piece) {
                shape.rows(Address(0), offset, piece.min(shape.len - offset), |row| {
                    let run = |start: Address| (start.0 as isize..).take(row.len);
                    seen.extend(row.starts().flat_map(run));
                });
            }
            prop_assert_eq!(shape.first().map(|at| at as isize), expected.first().copied());
            prop_assert_eq!(seen, expected);
        }
    }

    #[test]
    fn the_whole_blocks_in_a_fragment_of_a_vector_are_one_row() {
        let mut rows = Vec::new();
        let vector = Shape::run(0, 8).repeated(1000, 16).unwrap();
        vector.rows(Address(0), 3, 4000, |row| rows.push((row.start.0, row.len, row.count)));
        assert_eq!(rows, [(3, 5, 1), (16, 8, 499), (8000, 3, 1)]);
    }
}
