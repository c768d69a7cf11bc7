//! Evenly spaced blocks of a slice.

use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::convert::check_piece;
use super::{Buf, ConvertError, Pack, Readable, Unpack, Writable, copy};
use crate::{Error, Result};

/// Where the blocks of a [`Strided`] lie, counted in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stride {
    /// The start of the first block.
    pub start: usize,
    /// The length of each block.
    pub block: usize,
    /// The distance from one block's start to the next one's.
    pub step: usize,
    /// The number of blocks.
    pub count: usize,
}

/// Evenly spaced blocks of a slice, such as a column of a matrix. The message is the blocks alone.
/// It is a [`Pack`] and an [`Unpack`] too, so that a convertor of your own can contain one.
///
/// ```
/// use pml::{Stride, Strided, Tag, Worker};
///
/// let worker = Worker::join()?;
/// let me = (worker.rank(), Tag(0));
/// let matrix = [1, 2, 3, 4, 5, 6_u32];
/// let middle = Stride { start: 1, block: 1, step: 3, count: 2 };
/// worker.send(me, &Strided::new(&matrix[..], middle)?)?;
/// assert_eq!(worker.recv_vec::<u32>(me)?.1, [2, 5]);
/// # Ok::<(), pml::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Strided<B> {
    slice: B,
    /// In bytes.
    stride: Stride,
}

impl<T: Pod, B: Deref<Target = [T]>> Strided<B> {
    /// The blocks of `slice` that `stride` picks.
    ///
    /// # Errors
    ///
    /// [`Error::Buffer`] if blocks overlap or reach beyond the slice.
    pub fn new(slice: B, stride: Stride) -> Result<Self> {
        let Stride { start, block, step, count } = stride;
        let stride = if count == 0 || block == 0 || size_of::<T>() == 0 {
            Stride { start: 0, block: 1, step: 1, count: 0 }
        } else {
            let step = if count == 1 { block } else { step };
            let end = step.saturating_mul(count - 1).saturating_add(start).saturating_add(block);
            if step < block || end > slice.len() {
                let len = slice.len();
                return Err(Error::buffer(format!(
                    "{stride:?} overlaps or exceeds {len} elements"
                )));
            }
            let size = size_of::<T>();
            Stride { start: start * size, block: block * size, step: step * size, count }
        };
        Ok(Self { slice, stride })
    }

    /// Gives the slice back.
    pub fn into_inner(self) -> B {
        self.slice
    }
}

impl Stride {
    /// Calls `visit(range in the slice, range in the piece)` for the message's `len` bytes at `offset`.
    #[inline]
    fn runs(self, offset: usize, len: usize, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let mut block = self.start + offset / self.block * self.step;
        let (mut skip, mut done) = (offset % self.block, 0);
        while done < len {
            let run = (self.block - skip).min(len - done);
            visit(block + skip..block + skip + run, done..done + run);
            (block, skip, done) = (block + self.step, 0, done + run);
        }
    }
}

impl<T: Pod, B: Deref<Target = [T]> + Sync> Pack for Strided<B> {
    fn packed_len(&self) -> usize {
        self.stride.block * self.stride.count
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        check_piece(offset, out.len(), self.packed_len())?;
        let bytes: &[u8] = cast_slice(&self.slice);
        self.stride.runs(offset, out.len(), |from, to| copy(&mut out[to], &bytes[from]));
        Ok(())
    }
}

impl<T: Pod, B: DerefMut<Target = [T]> + Send> Unpack for Strided<B> {
    fn capacity(&self) -> usize {
        self.stride.block * self.stride.count
    }

    fn takes_any_order(&self) -> bool {
        true
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        check_piece(offset, data.len(), self.capacity())?;
        let bytes: &mut [u8] = cast_slice_mut(&mut self.slice);
        self.stride.runs(offset, data.len(), |to, from| copy(&mut bytes[to], &data[from]));
        Ok(())
    }
}

// SAFETY: the `Buf` points at the borrowed convertor, which is `Sync`.
unsafe impl<T: Pod, B: Deref<Target = [T]> + Sync> Readable for Strided<B> {
    fn readable(&self) -> Buf {
        Buf::packing(self)
    }
}

// SAFETY: the `Buf` points at the borrowed convertor, which is `Send`.
unsafe impl<T: Pod, B: DerefMut<Target = [T]> + Send> Writable for Strided<B> {
    fn writable(&mut self) -> Buf {
        Buf::unpacking(self)
    }
}
