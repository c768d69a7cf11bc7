//! Making datatypes, and asking about them.

use crate::abi::*;
use crate::datatype::{Block, Datatype, Derived, Layout, non_negative};
use crate::error::{Result, ensure, error};
use crate::object::Object;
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

/// `len` elements that start `at` elements in.
fn block(of: &Layout, at: c_int, len: c_int) -> Result<Block<'_>> {
    Ok(Block { at: i128::from(at) * of.extent() as i128, count: non_negative(len)?, of })
}

fn of_blocks<'a>(blocks: impl Iterator<Item = Result<Block<'a>>>) -> Result<Layout> {
    Layout::of_blocks(blocks.collect::<Result<Vec<_>>>()?)
}

pub(crate) fn type_contiguous(
    count: c_int,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    type_vector(count, 1, 1, old, new)
}

pub(crate) fn type_vector(
    count: c_int,
    len: c_int,
    stride: c_int,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        let stride = i128::from(stride) * old.extent() as i128;
        Layout::of_blocks([block(old, 0, len)?])?.repeated(0, non_negative(count)?, stride)
    })
}

pub(crate) fn type_indexed(
    count: c_int,
    lens: Ptr<c_int>,
    places: Ptr<c_int>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let blocks = places.array(count)?.iter().zip(lens.array(count)?);
    derive(old, new, |old| of_blocks(blocks.map(|(at, len)| block(old, at.get(), len.get()))))
}

pub(crate) fn type_create_indexed_block(
    count: c_int,
    len: c_int,
    places: Ptr<c_int>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        of_blocks(places.array(count)?.iter().map(|at| block(old, at.get(), len)))
    })
}

pub(crate) fn type_create_struct(
    count: c_int,
    lens: Ptr<c_int>,
    places: Ptr<MPI_Aint>,
    types: Ptr<MPI_Datatype>,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    runtime::get()?;
    let types = types.array(count)?.iter().map(|handle| Datatype::find(handle.get()));
    let types = types.collect::<Result<Vec<_>>>()?;
    let fields = types.iter().zip(places.array(count)?).zip(lens.array(count)?);
    let layout = of_blocks(fields.map(|((datatype, at), len)| {
        Ok(Block { at: at.get() as i128, ..block(datatype.layout(), 0, len.get())? })
    }))?;
    new.cell()?.set(Datatype::create(layout, false)?);
    Ok(())
}

pub(crate) fn type_create_resized(
    old: MPI_Datatype,
    lb: MPI_Aint,
    extent: MPI_Aint,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| old.resized(lb, extent))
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

pub(crate) fn type_size(datatype: MPI_Datatype, size: Ptr<c_int>) -> Result<()> {
    size.set(Datatype::find(datatype)?.layout().size().try_into().unwrap_or(MPI_UNDEFINED))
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

pub(crate) fn type_get_extent<N>(datatype: MPI_Datatype, lb: Ptr<N>, extent: Ptr<N>) -> Result<()>
where
    N: Copy + TryFrom<MPI_Aint>,
{
    let datatype = Datatype::find(datatype)?;
    let convert =
        |at| N::try_from(at).map_err(|_| error!(MPI_ERR_VALUE_TOO_LARGE, "{at} is too large"));
    lb.set(convert(datatype.layout().lower_bound())?)?;
    extent.set(convert(datatype.layout().extent())?)
}

pub(crate) fn pack_size(
    count: c_int,
    datatype: MPI_Datatype,
    comm: MPI_Comm,
    size: Ptr<c_int>,
) -> Result<()> {
    runtime::get()?.comm(comm)?;
    let len = Datatype::find(datatype)?.layout().size().checked_mul(non_negative(count)?);
    size.set(len.and_then(|len| len.try_into().ok()).unwrap_or(MPI_UNDEFINED))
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
