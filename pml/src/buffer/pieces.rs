//! A list of slices.

use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::convert::check_piece;
use super::{Buf, ConvertError, Pack, Readable, Unpack, Writable, copy};

/// Several slices that make up one message, in order. It is a [`Pack`] and an [`Unpack`] too, so
/// that a convertor of your own can contain one.
///
/// ```
/// use pml::{Pieces, Tag, Worker};
///
/// let worker = Worker::join()?;
/// let me = (worker.rank(), Tag(0));
/// worker.send(me, &Pieces::new([&b"head"[..], b"er and body"]))?;
///
/// let (mut header, mut rest) = ([0_u8; 6], [0_u8; 9]);
/// worker.recv(me, &mut Pieces::new([&mut header[..], &mut rest[..]]))?;
/// assert_eq!(&header, b"header");
/// # Ok::<(), pml::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Pieces<B> {
    slices: Vec<B>,
    /// Where each slice starts in the message, and last where the message ends.
    bounds: Vec<usize>,
}

impl<T: Pod, B: Deref<Target = [T]>> Pieces<B> {
    /// The message made of `slices`.
    pub fn new(slices: impl IntoIterator<Item = B>) -> Self {
        let slices: Vec<B> = slices.into_iter().collect();
        let ends = slices.iter().scan(0_usize, |end, slice| {
            *end = end.saturating_add(size_of_val::<[T]>(slice));
            Some(*end)
        });
        Self { bounds: std::iter::once(0).chain(ends).collect(), slices }
    }

    /// Gives the slices back.
    pub fn into_inner(self) -> Vec<B> {
        self.slices
    }

    /// The message's length in bytes.
    fn len(&self) -> usize {
        self.bounds[self.slices.len()]
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        check_piece(offset, out.len(), self.len())?;
        for (index, from, to) in runs(&self.bounds, offset, out.len()) {
            copy(&mut out[to], &cast_slice(&self.slices[index])[from]);
        }
        Ok(())
    }
}

/// `(slice, range in it, range in the piece)` for the message's `len` bytes at `offset`.
fn runs(
    bounds: &[usize],
    offset: usize,
    len: usize,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    let first = bounds.partition_point(|&start| start <= offset) - 1;
    (first..bounds.len() - 1).map_while(move |index| {
        let start = bounds[index];
        let (from, to) = (start.max(offset), bounds[index + 1].min(offset + len));
        (start < offset + len)
            .then(|| (index, from - start..to - start, from - offset..to - offset))
    })
}

impl<T: Pod, B: Deref<Target = [T]> + Sync> Pack for Pieces<B> {
    fn packed_len(&self) -> usize {
        self.len()
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        self.read(offset, out)
    }
}

impl<T: Pod, B: DerefMut<Target = [T]> + Send> Unpack for Pieces<B> {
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
        for (index, to, from) in runs(&self.bounds, offset, data.len()) {
            copy(&mut cast_slice_mut(&mut self.slices[index])[to], &data[from]);
        }
        Ok(())
    }
}

// SAFETY: the `Buf` points at the borrowed convertor, which is `Sync`.
unsafe impl<T: Pod, B: Deref<Target = [T]> + Sync> Readable for Pieces<B> {
    fn readable(&self) -> Buf {
        Buf::packing(self)
    }
}

// SAFETY: the `Buf` points at the borrowed convertor, which is `Send`.
unsafe impl<T: Pod, B: DerefMut<Target = [T]> + Send> Writable for Pieces<B> {
    fn writable(&mut self) -> Buf {
        Buf::unpacking(self)
    }
}
