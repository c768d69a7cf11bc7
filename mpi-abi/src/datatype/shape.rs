//! Where the bytes of a message lie.

use std::sync::Arc;

use pml::Raw;

use super::row::Row;
use crate::abi::Address;

/// Runs of bytes, in message order, as a tree that is no larger than the calls that made it.
///
/// Positions are relative in a datatype. Shifted by a buffer's address they are absolute, and the
/// shape stands for that memory: whoever makes one keeps the memory valid while it is in use.
#[derive(Debug, Clone)]
pub(crate) struct Shape {
    at: isize,
    len: usize,
    form: Form,
}

#[derive(Debug, Clone)]
enum Form {
    Run,
    Repeat {
        stride: isize,
        each: Arc<Shape>,
    },
    /// Each part with the offset in the message at which it ends. None is empty.
    List(Arc<[(usize, Shape)]>),
}

impl Shape {
    pub(crate) const EMPTY: Self = Self::run(0, 0);

    pub(crate) const fn run(at: isize, len: usize) -> Self {
        Self { at, len, form: Form::Run }
    }

    /// The memory of `slice`, which must stay borrowed while the shape is in use.
    pub(crate) fn of<T: bytemuck::Pod>(slice: &mut [T]) -> Self {
        Self::run(Address::of(slice.as_mut_ptr()).0 as isize, size_of_val(slice))
    }

    /// The length of the message.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn shifted(self, by: isize) -> Self {
        Self { at: self.at.wrapping_add(by), ..self }
    }

    /// `count` of these, `stride` apart. `None` if the message would be too long.
    pub(crate) fn repeated(&self, count: usize, stride: isize) -> Option<Self> {
        let len = self.len.checked_mul(count).filter(|&len| isize::try_from(len).is_ok())?;
        Some(match self.form {
            _ if len == 0 => Self::EMPTY,
            _ if count == 1 => self.clone(),
            Form::Run if stride == self.len as isize => Self::run(self.at, len),
            _ => Self { at: 0, len, form: Form::Repeat { stride, each: self.clone().into() } },
        })
    }

    /// One after another. `None` if the message would be too long.
    pub(crate) fn joined(shapes: impl IntoIterator<Item = Self>) -> Option<Self> {
        let (mut parts, mut len) = (Vec::<(usize, Self)>::new(), 0_usize);
        for shape in shapes.into_iter().filter(|shape| shape.len > 0) {
            len = len.checked_add(shape.len).filter(|&len| isize::try_from(len).is_ok())?;
            match (parts.last_mut(), &shape.form) {
                (Some((end, last @ Self { form: Form::Run, .. })), Form::Run)
                    if last.at.wrapping_add_unsigned(last.len) == shape.at =>
                {
                    (*end, last.len) = (len, last.len + shape.len);
                }
                _ => parts.push((len, shape)),
            }
        }
        Some(match parts.len() {
            0 | 1 => parts.pop().map_or(Self::EMPTY, |(_, only)| only),
            _ => Self { at: 0, len, form: Form::List(parts.into()) },
        })
    }

    /// The start, if it is a single run.
    pub(crate) fn contiguous(&self) -> Option<Address> {
        matches!(self.form, Form::Run).then_some(Address(self.at as usize))
    }

    pub(crate) fn as_raw(&self) -> Option<Raw> {
        // SAFETY: whoever made the shape keeps its memory valid.
        self.contiguous().map(|start| unsafe { Raw::new(start.as_ptr(), self.len) })
    }

    /// Where the message's first byte is.
    pub(crate) fn first(&self) -> Option<Address> {
        let (mut shape, mut at) = (self, Address(0));
        loop {
            at = at.offset(shape.at);
            shape = match &shape.form {
                Form::Run => return (shape.len > 0).then_some(at),
                Form::Repeat { each, .. } => each,
                Form::List(parts) => &parts[0].1,
            };
        }
    }

    /// Visits the rows that hold the message's `len` bytes at `offset`, which are all within it.
    #[inline]
    pub(super) fn rows(&self, offset: usize, len: usize, mut visit: impl FnMut(Row)) {
        assert!(offset <= self.len && len <= self.len - offset);
        if len > 0 {
            self.walk(Address(0), offset, len, &mut visit);
        }
    }

    /// Only the first part of a piece is entered in its middle, so only that costs a search.
    fn walk(&self, origin: Address, offset: usize, mut left: usize, visit: &mut impl FnMut(Row)) {
        let origin = origin.offset(self.at);
        match &self.form {
            Form::Run => visit(Row::single(origin.offset(offset as isize), left)),
            &Form::Repeat { stride, ref each } => {
                let (mut index, mut skip) =
                    if offset == 0 { (0, 0) } else { (offset / each.len, offset % each.len) };
                while left > 0 {
                    let origin = origin.offset(stride.wrapping_mul(index as isize));
                    if matches!(each.form, Form::Run) && skip == 0 && left > each.len {
                        let (len, count) = (each.len, left / each.len);
                        visit(Row { start: origin.offset(each.at), len, count, stride });
                        (index, left) = (index + count, left % len);
                    } else {
                        left -= each.enter(origin, skip, left, visit);
                        (index, skip) = (index + 1, 0);
                    }
                }
            }
            Form::List(parts) => {
                let mut index =
                    if offset == 0 { 0 } else { parts.partition_point(|(end, _)| *end <= offset) };
                let mut skip = offset - (parts[index].0 - parts[index].1.len);
                while left > 0 {
                    left -= parts[index].1.enter(origin, skip, left, visit);
                    (index, skip) = (index + 1, 0);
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
        match self.form {
            Form::Run => {
                visit(Row::single(origin.offset(self.at.wrapping_add_unsigned(skip)), len))
            }
            _ => self.walk(origin, skip, len, visit),
        }
        len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A shape, and the position of each of its bytes worked out the slow way.
    fn shapes() -> impl Strategy<Value = (Shape, Vec<isize>)> {
        let run = (-8..8_isize, 0..5_isize).prop_map(|(at, len)| {
            (Shape::run(at, len as usize), (at..at + len).collect::<Vec<_>>())
        });
        run.prop_recursive(4, 32, 4, |inner| {
            let repeat = (inner.clone(), 0..4_isize, -6..6_isize, -4..4_isize).prop_map(
                |((shape, bytes), count, stride, by)| {
                    let copies = (0..count).map(|copy| copy * stride + by);
                    let bytes = copies.flat_map(|start| bytes.iter().map(move |at| at + start));
                    (shape.repeated(count as usize, stride).unwrap().shifted(by), bytes.collect())
                },
            );
            let list = prop::collection::vec(inner, 0..4).prop_map(|parts| {
                let (shapes, bytes): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
                (Shape::joined(shapes).unwrap(), bytes.concat())
            });
            prop_oneof![repeat, list]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn a_message_may_be_cut_anywhere((shape, expected) in shapes(), piece in 1..17_usize) {
            let mut seen = Vec::new();
            for offset in (0..shape.len()).step_by(piece) {
                shape.rows(offset, piece.min(shape.len() - offset), |row| {
                    let run = |start: Address| (start.0 as isize..).take(row.len);
                    seen.extend(row.starts().flat_map(run));
                });
            }
            prop_assert_eq!(shape.first().map(|at| at.0 as isize), expected.first().copied());
            prop_assert_eq!(seen, expected);
        }
    }

    #[test]
    fn the_whole_blocks_in_a_piece_of_a_vector_are_one_row() {
        let mut rows = Vec::new();
        let vector = Shape::run(0, 8).repeated(1000, 16).unwrap();
        vector.rows(3, 4000, |row| rows.push((row.start.0, row.len, row.count)));
        assert_eq!(rows, [(3, 5, 1), (16, 8, 499), (8000, 3, 1)]);
    }

    #[test]
    fn runs_that_touch_become_one() {
        let pair = Shape::joined([Shape::run(8, 4), Shape::EMPTY, Shape::run(12, 4)]).unwrap();
        assert_eq!(pair.repeated(1 << 40, 8).unwrap().contiguous(), Some(Address(8)));
        assert_eq!(pair.repeated(2, 12).unwrap().contiguous(), None);
        assert!(pair.repeated(1 << 60, 8).is_none());
    }
}
