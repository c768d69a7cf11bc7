//! Committing and freeing datatypes, and asking about them.

use crate::abi::*;
use crate::datatype::{self, Contents, Datatype, Derived, Numbers};
use crate::error::{Result, ensure, error};
use crate::pointer::Ptr;

pub(crate) fn type_commit(datatype: Ptr<MPI_Datatype>) -> Result<()> {
    Datatype::find(datatype.get()?).map(|datatype| datatype.commit())
}

pub(crate) fn type_free(datatype: Ptr<MPI_Datatype>) -> Result<()> {
    Datatype::free(datatype.get()?)?;
    datatype.set(MPI_DATATYPE_NULL)
}

pub(crate) fn type_size(datatype: MPI_Datatype, size: Ptr<impl Count>) -> Result<()> {
    size.set(Count::or_undefined(Some(Datatype::find(datatype)?.layout().size())))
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

pub(crate) fn type_get_true_extent(
    datatype: MPI_Datatype,
    lb: Ptr<MPI_Aint>,
    extent: Ptr<MPI_Aint>,
) -> Result<()> {
    let bounds = Datatype::find(datatype)?.layout().true_bounds();
    lb.set(bounds.start as MPI_Aint)?;
    extent.set(bounds.len() as MPI_Aint)
}

/// Only the large-count forms can describe a datatype that a large-count constructor has made.
fn refuse_large_counts(handle: MPI_Datatype) -> Result<()> {
    let datatype = Datatype::find(handle)?;
    let has_none = datatype.definition().contents.large_counts.len() == 0;
    ensure!(has_none, MPI_ERR_TYPE, "{datatype} has large counts; call this function's _c form");
    Ok(())
}

pub(crate) fn type_get_envelope(
    datatype: MPI_Datatype,
    integers: Ptr<c_int>,
    addresses: Ptr<c_int>,
    datatypes: Ptr<c_int>,
    combiner: Ptr<c_int>,
) -> Result<()> {
    refuse_large_counts(datatype)?;
    envelope(datatype, [Some(integers), Some(addresses), None, Some(datatypes)], combiner)
}

pub(crate) fn type_get_envelope_c(
    datatype: MPI_Datatype,
    integers: Ptr<MPI_Count>,
    addresses: Ptr<MPI_Count>,
    large_counts: Ptr<MPI_Count>,
    datatypes: Ptr<MPI_Count>,
    combiner: Ptr<c_int>,
) -> Result<()> {
    envelope(datatype, [integers, addresses, large_counts, datatypes].map(Some), combiner)
}

/// The lengths of the arrays of integers, addresses, large counts and datatypes.
fn lengths(Contents { integers, addresses, large_counts, datatypes, .. }: &Contents) -> [usize; 4] {
    [integers.len(), addresses.len(), large_counts.len(), datatypes.len()]
}

fn envelope(
    datatype: MPI_Datatype,
    out: [Option<Ptr<impl Count>>; 4],
    combiner: Ptr<c_int>,
) -> Result<()> {
    let datatype = Datatype::find(datatype)?;
    let contents = &datatype.definition().contents;
    for (len, out) in lengths(contents).into_iter().zip(out) {
        let Some(out) = out else { continue };
        let too_many =
            |_| error!(MPI_ERR_VALUE_TOO_LARGE, "{len} arguments are too many for an int");
        out.set(len.try_into().map_err(too_many)?)?;
    }
    combiner.set(contents.combiner)
}

pub(crate) fn type_get_contents(
    datatype: MPI_Datatype,
    max_integers: c_int,
    max_addresses: c_int,
    max_datatypes: c_int,
    integers: Ptr<c_int>,
    addresses: Ptr<MPI_Aint>,
    datatypes: Ptr<MPI_Datatype>,
) -> Result<()> {
    refuse_large_counts(datatype)?;
    let room = [max_integers, max_addresses, 0, max_datatypes].map(i64::from);
    contents(datatype, room, integers, [addresses, Address(0).cast()], datatypes)
}

pub(crate) fn type_get_contents_c(
    datatype: MPI_Datatype,
    max_integers: MPI_Count,
    max_addresses: MPI_Count,
    max_large_counts: MPI_Count,
    max_datatypes: MPI_Count,
    integers: Ptr<c_int>,
    addresses: Ptr<MPI_Aint>,
    large_counts: Ptr<MPI_Count>,
    datatypes: Ptr<MPI_Datatype>,
) -> Result<()> {
    let room = [max_integers, max_addresses, max_large_counts, max_datatypes];
    contents(datatype, room, integers, [addresses, large_counts], datatypes)
}

fn contents(
    datatype: MPI_Datatype,
    room: [i64; 4],
    integers: Ptr<c_int>,
    [addresses, large_counts]: [Ptr<i64>; 2],
    datatypes: Ptr<MPI_Datatype>,
) -> Result<()> {
    fn copy<T: Copy>(numbers: &Numbers, out: Ptr<T>, narrow: fn(i64) -> T) -> Result<()> {
        let cells = out.array(numbers.len() as i64)?;
        cells.iter().zip(numbers.iter()).for_each(|(cell, number)| cell.set(narrow(number)));
        Ok(())
    }

    let datatype = &Datatype::find(datatype)?;
    let contents = &datatype.definition().contents;
    let is_named = contents.combiner == MPI_COMBINER_NAMED;
    ensure!(!is_named, MPI_ERR_TYPE, "{datatype} is a named datatype, and has no contents");
    let arrays = ["integers", "addresses", "large counts", "datatypes"];
    for ((len, room), what) in lengths(contents).into_iter().zip(room).zip(arrays) {
        ensure!(
            len as i64 <= room,
            MPI_ERR_ARG,
            "{datatype} needs room for {len} {what}, not {room}"
        );
    }
    copy(&contents.integers, integers, |number| number as c_int)?;
    copy(&contents.addresses, addresses, |number| number)?;
    copy(&contents.large_counts, large_counts, |number| number)?;
    let cells = datatypes.array(contents.datatypes.len() as i64)?;
    cells.iter().zip(Derived::handles(&contents.datatypes)?).for_each(|(cell, it)| cell.set(it));
    Ok(())
}

pub(crate) fn type_set_name(datatype: MPI_Datatype, name: Ptr<u8>) -> Result<()> {
    Datatype::find(datatype)?.set_name(name.read_name()?);
    Ok(())
}

pub(crate) fn type_get_name(datatype: MPI_Datatype, name: Ptr<u8>, len: Ptr<c_int>) -> Result<()> {
    let text = match datatype {
        MPI_DATATYPE_NULL => "MPI_DATATYPE_NULL".into(),
        _ => Datatype::find(datatype)?.name(),
    };
    len.set(name.write_text(&text, MPI_MAX_OBJECT_NAME)?)
}

pub(crate) fn type_match_size(class: c_int, size: c_int, out: Ptr<MPI_Datatype>) -> Result<()> {
    out.set(datatype::match_size(class, size)?)
}

pub(crate) fn type_get_value_index(
    value: MPI_Datatype,
    index: MPI_Datatype,
    pair: Ptr<MPI_Datatype>,
) -> Result<()> {
    Datatype::find(value).and(Datatype::find(index))?;
    pair.set(datatype::pair_of(value, index).unwrap_or(MPI_DATATYPE_NULL))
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
