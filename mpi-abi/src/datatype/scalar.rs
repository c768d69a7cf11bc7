//! The values of the basic datatypes, and their form in the external32 representation.

use std::ffi::{c_long, c_ulong};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use crate::abi::*;
use crate::error::{Result, error};
use crate::kernels::{LongDouble, Quad};

/// One basic element. Datatypes whose values are represented alike have the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scalar {
    format: Format,
    /// The bytes in memory, with both parts of a complex number.
    size: u8,
}

/// How external32 represents a number. It is always big-endian.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// With the same bits as in memory.
    Plain,
    /// As two plain numbers.
    Complex,
    /// As zero for false, and anything else for true.
    Logical,
    /// In 4 bytes.
    Long,
    /// In 4 bytes.
    UnsignedLong,
    /// In 2 bytes.
    WideChar,
    /// In quadruple precision, for each part of a complex number too.
    Extended,
}

impl convertor::Scalar for Scalar {
    fn size(self) -> usize {
        self.size.into()
    }
}

impl Scalar {
    pub(super) const fn new<T>(format: Format) -> Self {
        Self { format, size: size_of::<T>() as u8 }
    }

    pub(crate) fn external_size(self) -> usize {
        match self.format {
            Format::Long | Format::UnsignedLong => 4,
            Format::WideChar => 2,
            _ => self.size.into(),
        }
    }

    /// Fills `to` with the external form of the values in `from`.
    pub(crate) fn encode(self, from: &[u8], to: &mut [u8]) -> Result<()> {
        let (name, is_done) = match self.format {
            Format::Plain | Format::Complex | Format::Logical => {
                self.reorder(from, to);
                return Ok(());
            }
            Format::Long => {
                ("MPI_LONG", map(from, to, |it: c_long| i32::try_from(it).ok().map(i32::to_be)))
            }
            Format::UnsignedLong => {
                let narrow = |it: c_ulong| u32::try_from(it).ok().map(u32::to_be);
                ("MPI_UNSIGNED_LONG", map(from, to, narrow))
            }
            Format::WideChar => {
                let narrow = |it: libc::wchar_t| u16::try_from(it).ok().map(u16::to_be);
                ("MPI_WCHAR", map(from, to, narrow))
            }
            Format::Extended => {
                return extended(from, to, |it| Some(LongDouble(it).to_quad()?.0.to_be()));
            }
        };
        let size = self.external_size();
        is_done.ok_or_else(|| {
            error!(MPI_ERR_CONVERSION, "a value of {name} does not fit external32's {size} bytes")
        })
    }

    /// Fills `to` with the values whose external form is in `from`.
    pub(crate) fn decode(self, from: &[u8], to: &mut [u8]) -> Result<()> {
        match self.format {
            Format::Plain | Format::Complex | Format::Logical => self.reorder(from, to),
            Format::Long => _ = map(from, to, |it| Some(c_long::from(i32::from_be(it)))),
            Format::UnsignedLong => _ = map(from, to, |it| Some(c_ulong::from(u32::from_be(it)))),
            Format::WideChar => {
                map(from, to, |it| Some(libc::wchar_t::from(u16::from_be(it))));
            }
            Format::Extended => {
                extended(from, to, |it| Some(LongDouble::from_quad(Quad(u128::from_be(it)))?.0))?;
            }
        }
        // C and Fortran accept only one value as true.
        if self.format == Format::Logical {
            for value in to.chunks_exact_mut(self.size.into()) {
                let lowest = if cfg!(target_endian = "little") { 0 } else { value.len() - 1 };
                let is_true = value.iter().any(|&byte| byte != 0);
                value.fill(0);
                value[lowest] = is_true.into();
            }
        }
        Ok(())
    }

    /// Copies numbers from this machine's byte order to big-endian, or back.
    fn reorder(self, from: &[u8], to: &mut [u8]) {
        match if self.format == Format::Complex { self.size / 2 } else { self.size } {
            1 => to.copy_from_slice(from),
            2 => _ = map(from, to, |it| Some(u16::to_be(it))),
            4 => _ = map(from, to, |it| Some(u32::to_be(it))),
            8 => _ = map(from, to, |it| Some(u64::to_be(it))),
            _ => _ = map(from, to, |it| Some(u128::to_be(it))),
        }
    }
}

/// Converts each value of `from` to one of `to`, and stops at the first that has no counterpart.
fn map<A: Pod, B: Pod>(from: &[u8], to: &mut [u8], convert: impl Fn(A) -> Option<B>) -> Option<()> {
    let mut pairs = from.chunks_exact(size_of::<A>()).zip(to.chunks_exact_mut(size_of::<B>()));
    pairs.try_for_each(|(from, to)| {
        convert(pod_read_unaligned(from)).map(|value| to.copy_from_slice(bytes_of(&value)))
    })
}

fn extended(from: &[u8], to: &mut [u8], convert: fn(u128) -> Option<u128>) -> Result<()> {
    let unknown = || error!(MPI_ERR_CONVERSION, "the format of long double is not known here");
    map(from, to, convert).ok_or_else(unknown)
}
