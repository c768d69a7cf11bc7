//! MPI's type maps: a shape, and the bounds that say how elements follow one another.

use std::borrow::Borrow;
use std::ops::Range;

use crate::distribution::Distribution;
use crate::error::{Error, Result};
use crate::join::Joiner;
use crate::shape::Shape;

/// Where the bytes of one element lie, and in which order they are packed. It is MPI's derived
/// datatype, with the same rules. Cloning one is cheap.
///
/// A **displacement** counts from the element's origin. The **extent** is the distance from one
/// element's origin to the next one's.
///
/// ```
/// use convertor::Layout;
///
/// // `struct { int id; double position[3]; }`, without its padding.
/// let (int, double) = (Layout::of::<i32>(), Layout::of::<f64>());
/// let particle = Layout::structure([(0, 1, &int), (8, 3, &double)])?;
/// assert_eq!((particle.size(), particle.extent()), (28, 32));
///
/// // Particles 0, 1 and 7 of an array.
/// let chosen = particle.indexed([(0, 2), (7, 1)])?;
/// assert_eq!((chosen.size(), chosen.true_bounds()), (84, 0..256));
/// # Ok::<(), convertor::Error>(())
/// ```
///
/// # Errors
///
/// Each method that makes a layout or a shape may give [`Error::TooLarge`], and those that take a
/// list may give [`Error::OutOfMemory`].
#[derive(Debug, Clone)]
pub struct Layout {
    pub(crate) shape: Shape,
    /// What the data spans, if there is any. Views are sound because every run lies within it.
    data: Option<Span>,
    /// What the extent covers before it is padded. It is the same, except that it includes the
    /// padding of elements that were placed at byte displacements.
    covered: Option<Span>,
    /// Bounds set by `resized`, which replace the data's in every layout made of this one.
    explicit_bounds: Option<Span>,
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
        let bound = |at: i128| match at.unsigned_abs() < 1 << (isize::BITS - 3) {
            true => Ok(at as isize),
            false => Err(Error::TooLarge),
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

impl Layout {
    const EMPTY: Self =
        Self { shape: Shape::EMPTY, data: None, covered: None, explicit_bounds: None, align: 1 };

    /// All the bytes of one `T`.
    pub fn of<T>() -> Self {
        let data = (size_of::<T>() > 0).then_some(Span { low: 0, high: size_of::<T>() as isize });
        let (shape, align) = (Shape::run(0, size_of::<T>()), align_of::<T>() as isize);
        Self { shape, data, covered: data, explicit_bounds: None, align }
    }

    /// `count` consecutive elements, as with `MPI_Type_contiguous`.
    pub fn contiguous(&self, count: usize) -> Result<Self> {
        self.repeated(count, self.extent() as i128)
    }

    /// `count` blocks of `block` elements that start `stride` elements apart, as with
    /// `MPI_Type_vector`.
    pub fn vector(&self, count: usize, block: usize, stride: isize) -> Result<Self> {
        self.contiguous(block)?.repeated(count, stride as i128 * self.extent() as i128)
    }

    /// The same with `stride` in bytes, as with `MPI_Type_create_hvector`. The extent covers the
    /// padding of every element, as in MPICH and Open MPI, even if the stride is not aligned.
    pub fn hvector(&self, count: usize, block: usize, stride: isize) -> Result<Self> {
        self.with_padding().contiguous(block)?.repeated(count, stride as i128)
    }

    /// Blocks given as `(displacement, length)`, both in elements, as with `MPI_Type_indexed`.
    pub fn indexed(&self, blocks: impl IntoIterator<Item = (isize, usize)>) -> Result<Self> {
        let extent = self.extent() as i128;
        Self::of_blocks(blocks.into_iter().map(|(at, count)| (at as i128 * extent, count, self)))
    }

    /// The same with displacements in bytes, as with `MPI_Type_create_hindexed`. The extent
    /// covers padding as that of an [`hvector`](Self::hvector) does.
    pub fn hindexed(&self, blocks: impl IntoIterator<Item = (isize, usize)>) -> Result<Self> {
        let element = self.with_padding();
        Self::structure(blocks.into_iter().map(|(at, count)| (at, count, &element)))
    }

    /// Fields given as `(displacement in bytes, number of elements, their layout)`, as with
    /// `MPI_Type_create_struct`. The extent is padded to the strictest alignment of any field.
    pub fn structure<L: Borrow<Self>>(
        fields: impl IntoIterator<Item = (isize, usize, L)>,
    ) -> Result<Self> {
        Self::of_blocks(fields.into_iter().map(|(at, count, of)| (at as i128, count, of)))
    }

    /// The same data with another lower bound and extent, in bytes, as with
    /// `MPI_Type_create_resized`.
    pub fn resized(&self, lower_bound: isize, extent: isize) -> Result<Self> {
        let bounds = Span::new(lower_bound as i128, lower_bound as i128 + extent as i128)?;
        Ok(Self { explicit_bounds: Some(bounds), ..self.clone() })
    }

    /// A box within a row-major array of these elements, as with `MPI_Type_create_subarray`. Each
    /// dimension is `(the array's length, the range to take)`, and the last varies fastest. The
    /// extent is that of the whole array. For a column-major array, reverse the list.
    ///
    /// # Errors
    ///
    /// [`Error::OutsideArray`] if a range is not within its length.
    pub fn subarray(
        &self,
        dimensions: impl IntoIterator<Item = (usize, Range<usize>), IntoIter: DoubleEndedIterator>,
    ) -> Result<Self> {
        let (mut dimensions, mut layout) = (dimensions.into_iter(), self.clone());
        while let Some((len, range)) = dimensions.next_back() {
            if range.start > range.end || range.end > len {
                return Err(Error::OutsideArray { dimension: dimensions.count() });
            }
            let extent = layout.extent() as i128;
            let explicit_bounds = Some(Span::new(0, len as i128 * extent)?);
            let block = (range.start as i128 * extent, range.len(), &layout);
            layout = Self { explicit_bounds, ..Self::of_blocks([block])? };
        }
        Ok(layout)
    }

    /// One process's share of a row-major array of these elements, as with
    /// `MPI_Type_create_darray`. The last dimension varies fastest, and the extent is that of the
    /// whole array. For a column-major array, reverse the list.
    ///
    /// ```
    /// use convertor::{Distribution, Layout, View};
    ///
    /// let second_of_two = Distribution { len: 7, block: 2, processes: 2, process: 1 };
    /// let (layout, mut share) = (Layout::of::<u8>().darray([second_of_two])?, [0; 3]);
    /// View::new(&b"abcdefg"[..], &layout)?.pack(0, &mut share)?;
    /// assert_eq!(&share, b"cdg");
    /// # Ok::<(), convertor::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidDistribution`] if a block is empty or a process is out of range.
    pub fn darray(
        &self,
        dimensions: impl IntoIterator<Item = Distribution, IntoIter: DoubleEndedIterator>,
    ) -> Result<Self> {
        let (mut dimensions, mut layout) = (dimensions.into_iter(), self.clone());
        while let Some(share) = dimensions.next_back() {
            if !share.is_valid() {
                return Err(Error::InvalidDistribution { dimension: dimensions.count() });
            }
            let Distribution { len, block, processes, process } = share;
            let extent = layout.extent() as i128;
            let explicit_bounds = Some(Span::new(0, len as i128 * extent)?);
            // The start of a block that lies beyond the array is never used.
            let start = |number: usize| number.saturating_mul(block).min(len) as i128 * extent;
            let whole = match share.whole_blocks() {
                0 => Self::EMPTY,
                count => layout.contiguous(block)?.repeated(count, start(processes))?,
            };
            let short = (start(len / block), share.short_block(), &layout);
            let blocks = Self::of_blocks([(start(process), 1, &whole), short])?;
            layout = Self { explicit_bounds, ..blocks };
        }
        Ok(layout)
    }

    /// The bytes of data in one element, which is its length when packed.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape.len
    }

    /// The displacement at which the element's extent starts.
    #[inline]
    pub fn lower_bound(&self) -> isize {
        self.explicit_bounds.or(self.data).unwrap_or_default().low
    }

    /// The distance in bytes from one element to the next. [`resized`](Self::resized) can make it
    /// negative.
    #[inline]
    pub fn extent(&self) -> isize {
        let Span { low, high } = self.explicit_bounds.or(self.padded()).unwrap_or_default();
        high - low
    }

    /// The displacements from the lowest byte of data to the highest, whatever the extent is. It
    /// is `0..0` if there is no data.
    #[inline]
    pub fn true_bounds(&self) -> Range<isize> {
        let Span { low, high } = self.data.unwrap_or_default();
        low..high
    }

    /// `count` consecutive elements, of which the first has its origin at `address`.
    #[inline]
    pub fn at(&self, address: usize, count: usize) -> Result<Shape> {
        Ok(self.shape.repeated(count, self.extent())?.shifted(address as isize))
    }

    /// The bounds, unless there are explicit ones.
    #[inline]
    fn padded(&self) -> Option<Span> {
        let Span { low, high } = self.covered?;
        Some(Span { low, high: low + ((high - low + self.align - 1) & -self.align) })
    }

    /// The same, but the extent of any layout made of it covers its padding too.
    fn with_padding(&self) -> Self {
        Self { covered: self.padded(), ..self.clone() }
    }

    /// `count` copies, `stride` bytes apart.
    fn repeated(&self, count: usize, stride: i128) -> Result<Self> {
        let mut all = Self::EMPTY;
        all.cover(self, 0, count, stride)?;
        Ok(Self { shape: self.shape.repeated(count, stride as isize)?, ..all })
    }

    /// Takes `(displacement in bytes, count, layout)` one at a time, so that a long list of them is
    /// never held twice.
    fn of_blocks<L: Borrow<Self>>(
        blocks: impl IntoIterator<Item = (i128, usize, L)>,
    ) -> Result<Self> {
        let (mut all, mut joiner) = (Self::EMPTY, Joiner::default());
        for (at, count, of) in blocks {
            // It is borrowed only once, so the bounds and the shape come from the same layout.
            let of: &Self = of.borrow();
            all.cover(of, at, count, of.extent() as i128)?;
            joiner.push(at as isize, count, of.extent(), &of.shape)?;
        }
        Ok(Self { shape: joiner.finish()?, ..all })
    }

    /// Widens the bounds to cover `count` copies of `part`, the first at `at`, and `stride` apart.
    fn cover(&mut self, part: &Self, at: i128, count: usize, stride: i128) -> Result<()> {
        let Some(later) = count.checked_sub(1) else { return Ok(()) };
        // The limit is far enough out for a span to refuse it, and too near to overflow in one.
        let last = at + stride.saturating_mul(later as i128).clamp(-1 << 100, 1 << 100);
        let spans = [
            (&mut self.data, part.data),
            (&mut self.covered, part.covered),
            (&mut self.explicit_bounds, part.explicit_bounds),
        ];
        for (all, span) in spans {
            if let Some(span) = span {
                let swept = span.swept(at, last)?;
                *all = Some(all.map_or(swept, |all| all.union(swept)));
            }
        }
        self.align = self.align.max(part.align);
        Ok(())
    }
}
