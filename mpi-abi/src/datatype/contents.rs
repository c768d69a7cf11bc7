//! The arguments that a datatype was made with, kept for `MPI_Type_get_contents`.

use std::sync::Arc;

use integer_encoding::VarInt;

use super::Definition;
use crate::abi::*;
use crate::error::{Error, Result};

/// The arguments of one call of a constructor, sorted into the standard's four arrays.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) combiner: c_int,
    /// Whether the constructor was a large-count form.
    is_large: bool,
    pub(crate) integers: Numbers,
    pub(crate) addresses: Numbers,
    pub(crate) large_counts: Numbers,
    pub(crate) datatypes: Vec<Arc<Definition>>,
}

/// Some arguments of a constructor. They are read twice.
pub(crate) trait Values: IntoIterator<Item: Into<i64>, IntoIter: Clone> {}

impl<V: IntoIterator<Item: Into<i64>, IntoIter: Clone>> Values for V {}

impl Contents {
    /// For a constructor whose counts have the type `N`.
    pub(crate) fn new<N: Count>(combiner: c_int) -> Self {
        Self { combiner, is_large: size_of::<N>() > size_of::<c_int>(), ..Self::default() }
    }

    /// Adds arguments that are `int`s in both forms of the constructor.
    pub(crate) fn with_integers(mut self, values: impl Values) -> Result<Self> {
        self.integers.extend(values).map(|()| self)
    }

    /// Adds arguments that are `int`s, or `MPI_Count`s in the large-count form.
    pub(crate) fn with_counts(mut self, values: impl Values) -> Result<Self> {
        let array = if self.is_large { &mut self.large_counts } else { &mut self.integers };
        array.extend(values).map(|()| self)
    }

    /// Adds arguments that are `MPI_Aint`s, or `MPI_Count`s in the large-count form.
    pub(crate) fn with_addresses(mut self, values: impl Values) -> Result<Self> {
        let array = if self.is_large { &mut self.large_counts } else { &mut self.addresses };
        array.extend(values).map(|()| self)
    }

    pub(crate) fn constructor(&self) -> &'static str {
        match self.combiner {
            MPI_COMBINER_DUP => "MPI_Type_dup",
            MPI_COMBINER_CONTIGUOUS => "MPI_Type_contiguous",
            MPI_COMBINER_VECTOR => "MPI_Type_vector",
            MPI_COMBINER_HVECTOR => "MPI_Type_create_hvector",
            MPI_COMBINER_INDEXED => "MPI_Type_indexed",
            MPI_COMBINER_HINDEXED => "MPI_Type_create_hindexed",
            MPI_COMBINER_INDEXED_BLOCK => "MPI_Type_create_indexed_block",
            MPI_COMBINER_HINDEXED_BLOCK => "MPI_Type_create_hindexed_block",
            MPI_COMBINER_STRUCT => "MPI_Type_create_struct",
            MPI_COMBINER_SUBARRAY => "MPI_Type_create_subarray",
            MPI_COMBINER_DARRAY => "MPI_Type_create_darray",
            MPI_COMBINER_RESIZED => "MPI_Type_create_resized",
            MPI_COMBINER_F90_INTEGER => "MPI_Type_create_f90_integer",
            MPI_COMBINER_F90_REAL => "MPI_Type_create_f90_real",
            MPI_COMBINER_F90_COMPLEX => "MPI_Type_create_f90_complex",
            _ => "the standard",
        }
    }
}

/// A list of numbers that may be very long and is seldom read. Each is stored as a variable-length
/// difference from the one before, which for most block lengths and displacements is one byte.
#[derive(Default)]
pub(crate) struct Numbers {
    bytes: Vec<u8>,
    len: usize,
    last: i64,
}

impl Numbers {
    fn extend(&mut self, values: impl Values) -> Result<()> {
        let steps = values.into_iter().map(Into::into).scan(self.last, |last, value: i64| {
            Some(value.wrapping_sub(std::mem::replace(last, value)))
        });
        let (mut at, room) = (self.bytes.len(), steps.clone().map(i64::required_space).sum());
        self.bytes.try_reserve_exact(room).map_err(|_| Error::out_of_memory(room))?;
        self.bytes.resize(at + room, 0);
        for step in steps {
            at += step.encode_var(&mut self.bytes[at..]);
            (self.len, self.last) = (self.len + 1, self.last.wrapping_add(step));
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = i64> {
        let (mut bytes, mut value) = (&self.bytes[..], 0_i64);
        std::iter::from_fn(move || {
            let (step, len) = i64::decode_var(bytes)?;
            (bytes, value) = (&bytes[len..], value.wrapping_add(step));
            Some(value)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_however_far_apart_they_are() {
        let values = [0, i64::MIN, i64::MAX, -1, i64::MAX, 0, 64, 63, -64, i64::MIN, 1 << 40];
        let mut numbers = Numbers::default();
        values.chunks(3).for_each(|some| numbers.extend(some.iter().copied()).unwrap());
        assert_eq!((numbers.len(), numbers.iter().collect()), (values.len(), values.to_vec()));
    }
}
