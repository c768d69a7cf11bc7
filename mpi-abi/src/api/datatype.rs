//! Making datatypes, and asking about them.

use convertor::Layout;

use crate::abi::*;
use crate::datatype::{Datatype, Derived, non_negative};
use crate::error::{Result, ensure};
use crate::object::Object;
use crate::pointer::Ptr;
use crate::runtime;

/// Gives the program a handle to what `make` builds from the layout of `old`.
fn derive(
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
    make: impl FnOnce(&Layout) -> Result<Layout>,
) -> Result<()> {
    runtime::get()?;
    new.cell()?.set(Datatype::create(make(Datatype::find(old)?.layout())?, false)?);
    Ok(())
}

/// Has `make` build a layout from `blocks` one at a time, and fails if any of them is an error.
fn from_blocks<T>(
    blocks: impl Iterator<Item = Result<T>>,
    make: impl FnOnce(&mut dyn Iterator<Item = T>) -> Result<Layout, convertor::Error>,
) -> Result<Layout> {
    let mut invalid = None;
    let layout = make(&mut blocks.map_while(|it| it.map_err(|error| invalid = Some(error)).ok()));
    invalid.map_or(Ok(layout?), Err)
}

/// `len` elements that start `at` elements in.
fn block(at: impl Count, len: impl Count) -> Result<(isize, usize)> {
    Ok((at.into() as isize, non_negative(len)?))
}

pub(crate) fn type_contiguous(
    count: impl Count,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    type_vector(count, 1, 1, old, new)
}

pub(crate) fn type_vector(
    count: impl Count,
    len: impl Count,
    stride: impl Count,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        Ok(old.vector(non_negative(count)?, non_negative(len)?, stride.into() as isize)?)
    })
}

pub(crate) fn type_indexed(
    count: impl Count,
    lens: Ptr<impl Count>,
    displacements: Ptr<impl Count>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let blocks = displacements.array(count)?.iter().zip(lens.array(count)?);
    derive(old, new, |old| {
        from_blocks(blocks.map(|(at, len)| block(at.get(), len.get())), |it| old.indexed(it))
    })
}

pub(crate) fn type_create_indexed_block(
    count: impl Count,
    len: impl Count,
    displacements: Ptr<impl Count>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        let blocks = displacements.array(count)?.iter().map(|at| block(at.get(), len));
        from_blocks(blocks, |it| old.indexed(it))
    })
}

pub(crate) fn type_create_struct(
    count: impl Count,
    lens: Ptr<impl Count>,
    displacements: Ptr<MPI_Aint>,
    types: Ptr<MPI_Datatype>,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    runtime::get()?;
    let fields =
        types.array(count)?.iter().zip(displacements.array(count)?).zip(lens.array(count)?);
    let fields = fields.map(|((datatype, at), len)| {
        let datatype = Datatype::find(datatype.get())?;
        Ok((at.get() as isize, non_negative(len.get())?, datatype))
    });
    let layout = from_blocks(fields, |it| Layout::structure(it))?;
    new.cell()?.set(Datatype::create(layout, false)?);
    Ok(())
}

pub(crate) fn type_create_resized(
    old: MPI_Datatype,
    lb: MPI_Aint,
    extent: MPI_Aint,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| Ok(old.resized(lb as isize, extent as isize)?))
}

pub(crate) fn type_dup(old: MPI_Datatype, new: Ptr<MPI_Datatype>) -> Result<()> {
    runtime::get()?;
    let old = Datatype::find(old)?;
    new.cell()?.set(Datatype::create(old.layout().clone(), old.is_committed())?);
    Ok(())
}

pub(crate) fn type_commit(datatype: Ptr<MPI_Datatype>) -> Result<()> {
    Datatype::find(datatype.get()?).map(|datatype| datatype.commit())
}

pub(crate) fn type_free(datatype: Ptr<MPI_Datatype>) -> Result<()> {
    let freed = Object::<Derived>::free(datatype.get()?.0);
    ensure!(freed, MPI_ERR_TYPE, "that is not a datatype that the program has made");
    datatype.set(MPI_DATATYPE_NULL)
}

pub(crate) fn type_size(datatype: MPI_Datatype, size: Ptr<impl Count>) -> Result<()> {
    size.set(Count::or_undefined(Some(Datatype::find(datatype)?.layout().size())))
}

pub(crate) fn type_get_name(datatype: MPI_Datatype, name: Ptr<u8>, len: Ptr<c_int>) -> Result<()> {
    let text =
        match (datatype != MPI_DATATYPE_NULL).then(|| Datatype::find(datatype)).transpose()? {
            None => "MPI_DATATYPE_NULL",
            Some(Datatype::Predefined(predefined)) => predefined.name,
            Some(Datatype::Derived(_)) => "",
        };
    len.set(name.write_text(text.as_bytes(), MPI_MAX_OBJECT_NAME)?)
}

pub(crate) fn type_get_extent(
    datatype: MPI_Datatype,
    lb: Ptr<MPI_Aint>,
    extent: Ptr<MPI_Aint>,
) -> Result<()> {
    let datatype = Datatype::find(datatype)?;
    lb.set(datatype.layout().lower_bound() as MPI_Aint)?;
    extent.set(datatype.layout().extent() as MPI_Aint)
}

pub(crate) fn pack_size(
    count: impl Count,
    datatype: MPI_Datatype,
    comm: MPI_Comm,
    size: Ptr<impl Count>,
) -> Result<()> {
    runtime::get()?.comm(comm)?;
    let len = Datatype::find(datatype)?.layout().size().checked_mul(non_negative(count)?);
    size.set(Count::or_undefined(len))
}

pub(crate) fn get_address(location: Address, address: Ptr<MPI_Aint>) -> Result<()> {
    address.set(location.0 as MPI_Aint)
}

pub(crate) fn aint_add(base: MPI_Aint, displacement: MPI_Aint) -> MPI_Aint {
    base.wrapping_add(displacement)
}

pub(crate) fn aint_diff(first: MPI_Aint, second: MPI_Aint) -> MPI_Aint {
    first.wrapping_sub(second)
}
