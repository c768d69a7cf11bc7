//! A datatype's type map: its shape, and the bounds that say how elements follow one another.

use super::shape::Shape;
use super::too_large;
use crate::error::Result;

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
    fn new(low: i128, high: i128) -> Option<Self> {
        let bound = |at: i128| (at.unsigned_abs() < 1 << 61).then_some(at as isize);
        Some(Self { low: bound(low)?, high: bound(high)? })
    }

    /// What it covers when copies start anywhere from `first` to `last`.
    fn swept(self, first: i128, last: i128) -> Option<Self> {
        Self::new(self.low as i128 + first.min(last), self.high as i128 + first.max(last))
    }

    fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }
}

/// Consecutive elements at a displacement in bytes.
pub(crate) struct Block<'a> {
    pub(crate) at: i128,
    pub(crate) count: usize,
    pub(crate) of: &'a Layout,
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
        self.shape.repeated(count, self.extent()).ok_or_else(too_large)
    }

    /// The lowest displacement, and the length, of memory that holds `count` elements with their
    /// padding, which a user's operation may well copy.
    pub(crate) fn room_for(&self, count: usize) -> Result<(isize, usize)> {
        let last = (count.max(1) - 1) as i128 * self.extent() as i128;
        let bounds = Span { low: self.lower_bound(), high: self.lower_bound() + self.extent() };
        let all =
            bounds.union(self.data.unwrap_or_default()).swept(0, last).ok_or_else(too_large)?;
        Ok((all.low, all.high.abs_diff(all.low)))
    }

    /// `count` copies, the first at `at`, and `stride` bytes apart.
    pub(crate) fn repeated(&self, at: i128, count: usize, stride: i128) -> Result<Self> {
        let Some(later) = count.checked_sub(1) else { return Ok(Self::EMPTY) };
        // Far enough to be refused by a span, and not so far as to overflow in one.
        let last = at + stride.saturating_mul(later as i128).clamp(-1 << 100, 1 << 100);
        let swept = |span: Span| span.swept(at, last).ok_or_else(too_large);
        let shape = self.shape.repeated(count, stride as isize).ok_or_else(too_large)?;
        Ok(Self {
            shape: shape.shifted(at as isize),
            data: self.data.map(swept).transpose()?,
            marks: self.marks.map(swept).transpose()?,
            align: self.align,
        })
    }

    pub(crate) fn of_blocks<'a>(blocks: impl IntoIterator<Item = Block<'a>>) -> Result<Self> {
        let place = |Block { at, count, of }| of.repeated(at, count, of.extent() as i128);
        let parts = blocks.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            data: parts.iter().filter_map(|part| part.data).reduce(Span::union),
            marks: parts.iter().filter_map(|part| part.marks).reduce(Span::union),
            align: parts.iter().map(|part| part.align).max().unwrap_or(1),
            shape: Shape::joined(parts.into_iter().map(|part| part.shape)).ok_or_else(too_large)?,
        })
    }

    pub(crate) fn resized(&self, low: i64, extent: i64) -> Result<Self> {
        let marks = Span::new(low as i128, low as i128 + extent as i128).ok_or_else(too_large)?;
        Ok(Self { marks: Some(marks), ..self.clone() })
    }
}
