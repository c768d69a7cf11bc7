//! Datatypes, and buffers described by them.

mod data;
mod predefined;

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use convertor::Layout;
pub(crate) use data::Data;
use pml::Raw;
pub(crate) use predefined::Predefined;

use crate::abi::*;
use crate::error::{Error, Result, ensure, error};
use crate::object::{Object, pooled};

/// A datatype that the program has made.
#[derive(Clone)]
pub(crate) struct Derived(Arc<Definition>);

struct Definition {
    layout: Layout,
    committed: AtomicBool,
}

pooled!(Derived);

/// What any datatype's handle stands for.
pub(crate) enum Datatype {
    Predefined(&'static Predefined),
    Derived(Derived),
}

impl Datatype {
    pub(crate) fn find(handle: MPI_Datatype) -> Result<Self> {
        let derived = || Object::cloned(handle.0).map(Self::Derived);
        Predefined::find(handle).map(Self::Predefined).or_else(derived).ok_or_else(|| {
            error!(MPI_ERR_TYPE, "{:#x} is not a datatype of C or C++, or has been freed", handle.0)
        })
    }

    /// A datatype that is fit for communication.
    pub(crate) fn committed(handle: MPI_Datatype) -> Result<Self> {
        let datatype = Self::find(handle)?;
        ensure!(datatype.is_committed(), MPI_ERR_TYPE, "the datatype has not been committed");
        Ok(datatype)
    }

    pub(crate) fn create(layout: Layout, committed: bool) -> Result<MPI_Datatype> {
        let derived = Derived(Arc::new(Definition { layout, committed: committed.into() }));
        Ok(MPI_Datatype(Object::new(derived)?.handle()))
    }

    pub(crate) fn is_committed(&self) -> bool {
        !matches!(self, Self::Derived(derived) if !derived.0.committed.load(Relaxed))
    }

    pub(crate) fn commit(&self) {
        if let Self::Derived(derived) = self {
            derived.0.committed.store(true, Relaxed);
        }
    }

    pub(crate) fn layout(&self) -> &Layout {
        match self {
            Self::Predefined(predefined) => &predefined.layout,
            Self::Derived(derived) => &derived.0.layout,
        }
    }

    /// The `count` elements of a program's `buffer` that start at element number `first`.
    pub(crate) fn elements(&self, buffer: Address, first: i64, count: i64) -> Result<Data> {
        let layout = self.layout();
        let offset = (first as isize).checked_mul(layout.extent());
        let elements = Data::new(layout, buffer.offset(offset.unwrap_or(0)), non_negative(count)?)?;
        // At `MPI_BOTTOM`, the datatype itself must hold addresses.
        let is_null = buffer == MPI_BOTTOM && layout.true_bounds().start == 0;
        let usable = elements.len() == 0 || !(is_null || buffer == MPI_IN_PLACE);
        ensure!(
            usable,
            MPI_ERR_BUFFER,
            "a buffer is null, or MPI_IN_PLACE where that is not allowed"
        );
        offset.map(|_| elements).ok_or_else(too_large)
    }
}

impl Borrow<Layout> for Datatype {
    fn borrow(&self) -> &Layout {
        self.layout()
    }
}

pub(crate) fn non_negative(count: impl Into<i64>) -> Result<usize> {
    let count = count.into();
    usize::try_from(count).map_err(|_| error!(MPI_ERR_COUNT, "a count of {count} is negative"))
}

pub(crate) fn too_large() -> Error {
    convertor::Error::TooLarge.into()
}

/// A buffer, count and datatype as the program gave them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) address: Address,
    pub(crate) count: i64,
    pub(crate) datatype: MPI_Datatype,
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn new(address: Address, count: impl Into<i64>, datatype: MPI_Datatype) -> Self {
        Self { address, count: count.into(), datatype }
    }

    /// The length, if this is the common case: a plain array of a predefined type, in good order.
    #[inline(always)]
    fn plain_len(self) -> Option<usize> {
        let size = predefined::dense_size(self.datatype);
        // The bound keeps the product from overflowing, and turns negative counts away too.
        if size == 0 || self.count as u64 >= 1 << 56 || self.address.0 <= MPI_IN_PLACE.0 {
            return None;
        }
        Some(self.count as usize * size)
    }

    /// The bytes, in that case.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<Raw> {
        // SAFETY: the standard leaves the buffer to the library until its request is completed. It
        // is the C caller's memory, and that caller answers for what it sends being initialised.
        self.plain_len().map(|len| unsafe { Raw::new(self.address.as_ptr(), len) })
    }

    /// The buffer of a collective, with `blocks` times the count, in that case.
    #[inline(always)]
    pub(crate) fn plain_blocks(self, blocks: usize) -> Option<coll::Raw> {
        let len = Self { count: self.count.checked_mul(blocks as i64)?, ..self }.plain_len()?;
        // SAFETY: as in `plain`.
        Some(unsafe { coll::Raw::new(self.address.as_ptr(), len) })
    }

    /// The same in any case.
    pub(crate) fn blocks(self, blocks: usize) -> Result<coll::Raw> {
        if let Some(plain) = self.plain_blocks(blocks) {
            return Ok(plain);
        }
        non_negative(self.count)?;
        let all = Self { count: self.count.saturating_mul(blocks as i64), ..self };
        all.data().map(Data::into_collective)
    }

    pub(crate) fn data(self) -> Result<Data> {
        Datatype::committed(self.datatype)?.elements(self.address, 0, self.count)
    }

    /// `None` for `MPI_IN_PLACE`, whose count and datatype mean nothing.
    pub(crate) fn blocks_unless_in_place(self, blocks: usize) -> Result<Option<coll::Raw>> {
        (self.address != MPI_IN_PLACE).then(|| self.blocks(blocks)).transpose()
    }
}
