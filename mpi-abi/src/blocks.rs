//! A collective's buffer whose blocks each have a length and a displacement of their own.

use coll::{Blocks, Raw};

use crate::abi::*;
use crate::datatype::{Data, Datatype, non_negative, too_large};
use crate::error::{Result, ensure};
use crate::pointer::Ptr;

/// The buffer of a rank that has no use for one.
#[inline(always)]
pub(crate) fn no_data() -> Raw {
    Data::EMPTY.into_collective()
}

pub(crate) fn none() -> (Raw, Blocks) {
    (no_data(), Blocks::default())
}

/// The `blocks` of `buffer`, each a displacement and a count in elements.
pub(crate) fn in_elements(
    buffer: Address,
    blocks: impl Iterator<Item = (i64, i64)> + Clone,
    datatype: MPI_Datatype,
) -> Result<(Raw, Blocks)> {
    let datatype = Datatype::committed(datatype)?;
    // The buffer that `coll` gets runs from the lowest element that is used to the highest.
    let (mut low, mut high) = (i64::MAX, i64::MIN);
    for (at, count) in blocks.clone() {
        if non_negative(count)? > 0 {
            (low, high) =
                (low.min(at), high.max(i64::checked_add(at, count).ok_or_else(too_large)?));
        }
    }
    let (low, high) = if low < high { (low, high) } else { (0, 0) };
    let all = datatype.elements(buffer, low, high.checked_sub(low).ok_or_else(too_large)?)?;
    let bytes = |at: i64| (at - low) as usize * datatype.layout().size();
    let ranges =
        blocks.map(|(at, count)| if count > 0 { bytes(at)..bytes(at + count) } else { 0..0 });
    Ok((all.into_collective(), Blocks::ranges(ranges)))
}

/// A buffer with its arrays of counts and displacements, as the program gave them.
#[derive(Clone, Copy)]
pub(crate) struct Varying<N, D> {
    buffer: Address,
    counts: Ptr<N>,
    displacements: Ptr<D>,
}

impl<N: Count, D: Count> Varying<N, D> {
    pub(crate) fn new(buffer: Address, counts: Ptr<N>, displacements: Ptr<D>) -> Self {
        Self { buffer, counts, displacements }
    }

    /// What gives the displacement and the count of any of `len` blocks.
    fn reader(self, len: usize) -> Result<impl Fn(usize) -> (i64, i64) + Clone> {
        let (displacements, counts) =
            (self.displacements.array(len as i64)?, self.counts.array(len as i64)?);
        Ok(move |at: usize| (displacements[at].get().into(), counts[at].get().into()))
    }

    /// All of its `len` blocks.
    pub(crate) fn all(self, len: usize, datatype: MPI_Datatype) -> Result<(Raw, Blocks)> {
        self.some(len, 0..len, datatype)
    }

    /// Those of its `len` blocks that are `used`, in that order.
    pub(crate) fn some(
        self,
        len: usize,
        used: impl Iterator<Item = usize> + Clone,
        datatype: MPI_Datatype,
    ) -> Result<(Raw, Blocks)> {
        in_elements(self.buffer, used.map(self.reader(len)?), datatype)
    }

    /// The same if each block has its own datatype, and the displacements are in bytes.
    pub(crate) fn typed(
        self,
        len: usize,
        used: impl Iterator<Item = usize>,
        datatypes: Ptr<MPI_Datatype>,
    ) -> Result<(Raw, Blocks)> {
        let (read, datatypes) = (self.reader(len)?, datatypes.array(len as i64)?);
        let parts = used.map(|at| match read(at) {
            // Programs pass any datatype for a block that is empty, even the null one.
            (_, 0) => Ok(Data::EMPTY),
            (bytes, count) => {
                ensure!(self.buffer != MPI_IN_PLACE, MPI_ERR_BUFFER, "MPI_IN_PLACE is not allowed");
                let start = self.buffer.offset(bytes as isize);
                Datatype::committed(datatypes[at].get())?.elements(start, 0, count)
            }
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let blocks = Blocks::counts(parts.iter().map(Data::len));
        Ok((Data::joined(parts)?.into_collective(), blocks))
    }

    /// `None` for `MPI_IN_PLACE`, whose other arguments mean nothing.
    pub(crate) fn unless_in_place<T>(
        self,
        read: impl FnOnce(Self) -> Result<T>,
    ) -> Result<Option<T>> {
        (self.buffer != MPI_IN_PLACE).then(|| read(self)).transpose()
    }
}
