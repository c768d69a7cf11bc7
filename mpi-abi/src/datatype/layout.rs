//! A datatype's type map: its shape, and the bounds that say how elements follow one another.

use std::borrow::Borrow;

use super::join::Joiner;
use super::shape::{Shape, ShapeError};

type Result<T, E = ShapeError> = std::result::Result<T, E>;

#[derive(Debug, Clone)]
pub(crate) struct Layout {
    shape: Shape,
    /// What the data spans, if there is any.
    data: Option<Span>,
    /// Bounds set by `MPI_Type_create_resized`, which outrank the data's in every type made of it.
    marks: Option<Span>,
    /// The strictest alignment of any part.
    align: isize,
}

#[derive(Debug, Clone, Copy, Default)]
struct Span {
    low: isize,
    high: isize,
}

impl Span {
    /// Keeps far enough from the ends of `isize` that extents cannot overflow.
    fn new(low: i128, high: i128) -> Result<Self> {
        let bound = |at: i128| match at.unsigned_abs() < 1 << 61 {
            true => Ok(at as isize),
            false => Err(ShapeError::TooLarge),
        };
        Ok(Self { low: bound(low)?, high: bound(high)? })
    }

    /// What it covers when copies start anywhere from `first` to `last`.
    fn swept(self, first: i128, last: i128) -> Result<Self> {
        Self::new(self.low as i128 + first.min(last), self.high as i128 + first.max(last))
    }

    fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }
}

/// Consecutive elements at a displacement in bytes.
pub(crate) struct Block<L> {
    pub(crate) at: i128,
    pub(crate) count: usize,
    pub(crate) of: L,
}

impl Layout {
    const EMPTY: Self = Self { shape: Shape::EMPTY, data: None, marks: None, align: 1 };

    pub(crate) fn scalar(size: usize, align: usize) -> Self {
        let data = Some(Span { low: 0, high: size as isize });
        Self { shape: Shape::run(0, size), data, marks: None, align: align as isize }
    }

    /// The bytes of data in one element.
    pub(crate) fn size(&self) -> usize {
        self.shape.len()
    }

    /// The displacement of the lowest byte of data.
    pub(crate) fn start(&self) -> isize {
        self.data.unwrap_or_default().low
    }

    pub(crate) fn lower_bound(&self) -> isize {
        self.marks.map_or(self.start(), |marks| marks.low)
    }

    pub(crate) fn extent(&self) -> isize {
        let Span { low, high } = self.data.unwrap_or_default();
        let padded = (high - low + self.align - 1) & -self.align;
        self.marks.map_or(padded, |marks| marks.high - marks.low)
    }

    /// The shape of `count` consecutive elements.
    pub(crate) fn elements(&self, count: usize) -> Result<Shape> {
        self.shape.repeated(count, self.extent())
    }

    /// The lowest displacement, and the length, of memory that holds `count` elements with their
    /// padding, which a user's operation may well copy.
    pub(crate) fn room_for(&self, count: usize) -> Result<(isize, usize)> {
        let last = (count.max(1) - 1) as i128 * self.extent() as i128;
        let bounds = Span { low: self.lower_bound(), high: self.lower_bound() + self.extent() };
        let all = bounds.union(self.data.unwrap_or_default()).swept(0, last)?;
        Ok((all.low, all.high.abs_diff(all.low)))
    }

    /// `count` copies, `stride` bytes apart.
    pub(crate) fn repeated(&self, count: usize, stride: i128) -> Result<Self> {
        let mut all = Self::EMPTY;
        all.cover(self, 0, count, stride)?;
        Ok(Self { shape: self.shape.repeated(count, stride as isize)?, ..all })
    }

    /// Takes blocks one at a time, so that a long list of them is never held twice.
    pub(crate) fn of_blocks<L: Borrow<Self>, E: From<ShapeError>>(
        blocks: impl IntoIterator<Item = Result<Block<L>, E>>,
    ) -> Result<Self, E> {
        let (mut all, mut joiner) = (Self::EMPTY, Joiner::default());
        for block in blocks {
            let Block { at, count, of } = block?;
            let (of, extent) = (of.borrow(), of.borrow().extent());
            all.cover(of, at, count, extent as i128)?;
            joiner.push(at as isize, count, extent, &of.shape)?;
        }
        Ok(Self { shape: joiner.finish()?, ..all })
    }

    /// Widens the bounds to cover `count` copies of `part`, the first at `at`, and `stride` apart.
    fn cover(&mut self, part: &Self, at: i128, count: usize, stride: i128) -> Result<()> {
        let Some(later) = count.checked_sub(1) else { return Ok(()) };
        // Far enough to be refused by a span, and not so far as to overflow in one.
        let last = at + stride.saturating_mul(later as i128).clamp(-1 << 100, 1 << 100);
        for (all, span) in [(&mut self.data, part.data), (&mut self.marks, part.marks)] {
            if let Some(span) = span {
                let swept = span.swept(at, last)?;
                *all = Some(all.map_or(swept, |all| all.union(swept)));
            }
        }
        self.align = self.align.max(part.align);
        Ok(())
    }

    pub(crate) fn resized(&self, low: i64, extent: i64) -> Result<Self> {
        let marks = Span::new(low as i128, low as i128 + extent as i128)?;
        Ok(Self { marks: Some(marks), ..self.clone() })
    }
}
