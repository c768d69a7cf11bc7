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

    /// The message's length in bytes.
    fn len(&self) -> usize {
        self.stride.block * self.stride.count
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        check_piece(offset, out.len(), self.len())?;
        let bytes: &[u8] = cast_slice(&self.slice);
        let Stride { block, step, .. } = self.stride;
        self.stride.parts(offset, out.len(), |from, to| {
            copy_blocks(&mut out[to], block, &bytes[from], step, block);
        });
        Ok(())
    }
}

impl Stride {
    /// Calls `visit(range in the slice, range in the piece)` for the message's `len` bytes at
    /// `offset`: for the first run, for all the whole blocks after it with their gaps, and for the
    /// last run, which may have no gap.
    #[inline]
    fn parts(self, offset: usize, len: usize, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let Self { start, block, step, .. } = self;
        let (first, skip) = (start + offset / block * step, offset % block);
        let head = len.min(block - skip);
        if head > 0 {
            visit(first + skip..first + skip + head, 0..head);
        }
        if head < len {
            let whole = (len - head - 1) / block;
            let (last, tail) = (first + step + whole * step, head + whole * block);
            visit(first + step..last, head..tail);
            visit(last..last + len - tail, tail..len);
        }
    }
}

/// Copies one of a stride's [`parts`](Stride::parts), whose blocks start `to_step` and `from_step`
/// apart. The loop is chosen once, so that a short block costs no call and no decision.
fn copy_blocks(to: &mut [u8], to_step: usize, from: &[u8], from_step: usize, block: usize) {
    /// Moves the first `N` bytes of each block, and the last `N` if there are more.
    #[inline(always)]
    fn by<'a, const N: usize>(blocks: impl Iterator<Item = (&'a mut [u8], &'a [u8])>, len: usize) {
        match len - N {
            0 => blocks.for_each(|(to, from)| to[..N].copy_from_slice(&from[..N])),
            back => blocks.for_each(|(to, from)| {
                to[..N].copy_from_slice(&from[..N]);
                to[back..back + N].copy_from_slice(&from[back..back + N]);
            }),
        }
    }

    if to.len() == from.len() {
        return copy(to, from);
    }
    assert!(block <= to_step && block <= from_step);
    let blocks = to.chunks_exact_mut(to_step).zip(from.chunks_exact(from_step));
    match block {
        1 => by::<1>(blocks, block),
        2..4 => by::<2>(blocks, block),
        4..8 => by::<4>(blocks, block),
        8..16 => by::<8>(blocks, block),
        16..32 => by::<16>(blocks, block),
        32..64 => by::<32>(blocks, block),
        64..128 => by::<64>(blocks, block),
        128..=256 => by::<128>(blocks, block),
        _ => blocks.for_each(|(to, from)| to[..block].copy_from_slice(&from[..block])),
    }
}

impl<T: Pod, B: Deref<Target = [T]> + Sync> Pack for Strided<B> {
    fn packed_len(&self) -> usize {
        self.len()
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        self.read(offset, out)
    }
}

impl<T: Pod, B: DerefMut<Target = [T]> + Send> Unpack for Strided<B> {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn takes_any_order(&self) -> bool {
        true
    }

    fn can_repack(&self) -> bool {
        true
    }

    fn repack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        self.read(offset, out)
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        check_piece(offset, data.len(), self.capacity())?;
        let bytes: &mut [u8] = cast_slice_mut(&mut self.slice);
        let Stride { block, step, .. } = self.stride;
        self.stride.parts(offset, data.len(), |to, from| {
            copy_blocks(&mut bytes[to], step, &data[from], block, block);
        });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_every_length_may_be_cut_anywhere() {
        for (block, gap) in (1..300).flat_map(|block| [(block, 0), (block, 3)]) {
            let stride = Stride { start: 2, block, step: block + gap, count: 9 };
            let is_picked = |at: usize| at >= 2 && (at - 2) % stride.step < block;
            let byte = |at| if is_picked(at) { (at % 251) as u8 } else { 255 };
            let slice: Vec<u8> = (0..2 + 8 * stride.step + block).map(byte).collect();
            let message: Vec<u8> = slice.iter().copied().filter(|&byte| byte != 255).collect();
            for piece in [block, 3 * block + 1, 9 * block] {
                let from = Strided::new(&slice[..], stride).unwrap();
                let mut to = Strided::new(vec![255_u8; slice.len()], stride).unwrap();
                for (offset, expected) in (0..).step_by(piece).zip(message.chunks(piece)) {
                    let mut packed = vec![0; expected.len()];
                    from.pack(offset, &mut packed).unwrap();
                    assert_eq!(packed, expected);
                    to.unpack(offset, &packed).unwrap();
                }
                assert_eq!(to.into_inner(), slice);
            }
        }
    }
}
