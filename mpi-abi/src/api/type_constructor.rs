//! Making datatypes. Each constructor builds a layout, and records its arguments in the order in
//! which `MPI_Type_get_contents` gives them back.

use std::cell::Cell;
use std::iter::{once, repeat};
use std::sync::Arc;

use convertor::{Distribution, Layout};

use crate::abi::*;
use crate::datatype::{Contents, Datatype, Definition, Derived, non_negative, parameterized};
use crate::error::{Error, Result, ensure, error};
use crate::pointer::Ptr;
use crate::runtime;

/// What `make` builds from the layout of `old`.
fn define(
    old: &Datatype,
    make: impl FnOnce(&Layout) -> Result<(Layout, Contents)>,
) -> Result<Arc<Definition>> {
    let (layout, mut contents) = make(old.layout())?;
    contents.datatypes = vec![Arc::clone(old.definition())];
    old.definition().rearranged(layout, contents)
}

/// Gives the program a handle to that.
fn derive(
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
    make: impl FnOnce(&Layout) -> Result<(Layout, Contents)>,
) -> Result<()> {
    runtime::get()?;
    new.cell()?.set(Derived::create(define(&Datatype::find(old)?, make)?, false)?);
    Ok(())
}

/// The `count` numbers of an array.
fn values(array: Ptr<impl Count>, count: impl Count) -> Result<impl Array<i64>> {
    Ok(array.array(count)?.iter().map(|number| number.get().into()))
}

/// The same for block lengths, none of which may be negative.
fn block_lengths(array: Ptr<impl Count>, count: impl Count) -> Result<impl Array<i64>> {
    let lens = values(array, count)?;
    lens.clone().try_for_each(|len| non_negative(len).map(drop))?;
    Ok(lens)
}

/// A program's array, which may be too long to copy.
trait Array<T>: Iterator<Item = T> + Clone {}

impl<T, I: Iterator<Item = T> + Clone> Array<T> for I {}

/// Pairs displacements with lengths that have been checked.
fn blocks(displacements: &impl Array<i64>, lens: impl Array<i64>) -> impl Array<(isize, usize)> {
    displacements.clone().zip(lens).map(|(at, len)| (at as isize, len as usize))
}

pub(crate) fn type_contiguous<N: Count>(
    count: N,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        let contents = Contents::new::<N>(MPI_COMBINER_CONTIGUOUS).with_counts([count])?;
        Ok((old.contiguous(non_negative(count)?)?, contents))
    })
}

pub(crate) fn type_vector<N: Count>(
    count: N,
    len: N,
    stride: N,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        let layout =
            old.vector(non_negative(count)?, non_negative(len)?, stride.into() as isize)?;
        Ok((layout, Contents::new::<N>(MPI_COMBINER_VECTOR).with_counts([count, len, stride])?))
    })
}

pub(crate) fn type_create_hvector<N: Count>(
    count: N,
    len: N,
    stride: MPI_Aint,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| {
        let layout = old.hvector(non_negative(count)?, non_negative(len)?, stride as isize)?;
        let contents = Contents::new::<N>(MPI_COMBINER_HVECTOR).with_counts([count, len])?;
        Ok((layout, contents.with_addresses([stride])?))
    })
}

pub(crate) fn type_indexed<N: Count>(
    count: N,
    lens: Ptr<N>,
    displacements: Ptr<N>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let (lens, displacements) = (block_lengths(lens, count)?, values(displacements, count)?);
    derive(old, new, |old| {
        let layout = old.indexed(blocks(&displacements, lens.clone()))?;
        let counts = once(count.into()).chain(lens).chain(displacements);
        Ok((layout, Contents::new::<N>(MPI_COMBINER_INDEXED).with_counts(counts)?))
    })
}

pub(crate) fn type_create_hindexed<N: Count>(
    count: N,
    lens: Ptr<N>,
    displacements: Ptr<MPI_Aint>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let (lens, displacements) = (block_lengths(lens, count)?, values(displacements, count)?);
    derive(old, new, |old| {
        let layout = old.hindexed(blocks(&displacements, lens.clone()))?;
        let counts = once(count.into()).chain(lens);
        let contents = Contents::new::<N>(MPI_COMBINER_HINDEXED).with_counts(counts)?;
        Ok((layout, contents.with_addresses(displacements)?))
    })
}

pub(crate) fn type_create_indexed_block<N: Count>(
    count: N,
    len: N,
    displacements: Ptr<N>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let (lens, displacements) = (repeat(non_negative(len)? as i64), values(displacements, count)?);
    derive(old, new, |old| {
        let layout = old.indexed(blocks(&displacements, lens))?;
        let contents = Contents::new::<N>(MPI_COMBINER_INDEXED_BLOCK).with_counts([count, len])?;
        Ok((layout, contents.with_counts(displacements)?))
    })
}

pub(crate) fn type_create_hindexed_block<N: Count>(
    count: N,
    len: N,
    displacements: Ptr<MPI_Aint>,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    let (lens, displacements) = (repeat(non_negative(len)? as i64), values(displacements, count)?);
    derive(old, new, |old| {
        let layout = old.hindexed(blocks(&displacements, lens))?;
        let contents = Contents::new::<N>(MPI_COMBINER_HINDEXED_BLOCK).with_counts([count, len])?;
        Ok((layout, contents.with_addresses(displacements)?))
    })
}

pub(crate) fn type_create_struct<N: Count>(
    count: N,
    lens: Ptr<N>,
    displacements: Ptr<MPI_Aint>,
    types: Ptr<MPI_Datatype>,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    runtime::get()?;
    let (lens, displacements) = (block_lengths(lens, count)?, values(displacements, count)?);
    let (handles, mut datatypes) = (types.array(count)?, Vec::new());
    let no_memory = |_| Error::out_of_memory(size_of_val(handles));
    datatypes.try_reserve_exact(handles.len()).map_err(no_memory)?;
    for handle in handles {
        datatypes.push(Arc::clone(Datatype::find(handle.get())?.definition()));
    }
    let counts = once(count.into()).chain(lens.clone());
    let contents = Contents::new::<N>(MPI_COMBINER_STRUCT).with_counts(counts)?;
    let mut contents = contents.with_addresses(displacements.clone())?;
    contents.datatypes = datatypes;
    let definition = Definition::structure(blocks(&displacements, lens), contents)?;
    new.cell()?.set(Derived::create(definition, false)?);
    Ok(())
}

/// What `describe` says of each dimension of an array, with the one that varies fastest last.
fn dimensions<T>(
    count: c_int,
    order: c_int,
    describe: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<T>> {
    let mut all = (0..count as usize).map(describe).collect::<Result<Vec<_>>>()?;
    match order {
        MPI_ORDER_C => {}
        MPI_ORDER_FORTRAN => all.reverse(),
        _ => return Err(error!(MPI_ERR_ARG, "{order} is not MPI_ORDER_C or MPI_ORDER_FORTRAN")),
    }
    Ok(all)
}

fn positive(number: impl Into<i64>, what: &str) -> Result<usize> {
    let number = number.into();
    ensure!(number > 0, MPI_ERR_ARG, "{what} must be positive, not {number}");
    Ok(number as usize)
}

pub(crate) fn type_create_subarray<N: Count>(
    ndims: c_int,
    sizes: Ptr<N>,
    subsizes: Ptr<N>,
    starts: Ptr<N>,
    order: c_int,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    positive(ndims, "the number of dimensions")?;
    let arrays = [sizes.array(ndims)?, subsizes.array(ndims)?, starts.array(ndims)?];
    let dimensions = dimensions(ndims, order, |at| {
        let [size, len, start] = arrays.map(|array| array[at].get().into());
        let whole = positive(size, "an array's size")?;
        ensure!(
            (0..=size).contains(&len) && (0..=size - len).contains(&start),
            MPI_ERR_ARG,
            "dimension {at} has {size} elements, and so not {len} from {start} on"
        );
        Ok((whole, start as usize..(start + len) as usize))
    })?;
    derive(old, new, |old| {
        let contents = Contents::new::<N>(MPI_COMBINER_SUBARRAY).with_integers([ndims])?;
        let contents = contents.with_counts(arrays.into_iter().flatten().map(Cell::get))?;
        Ok((old.subarray(dimensions)?, contents.with_integers([order])?))
    })
}

/// The length of the blocks that the `processes` of one dimension get in turn.
fn block_length(len: usize, distribution: c_int, darg: c_int, processes: usize) -> Result<usize> {
    let block = match (distribution, darg) {
        (MPI_DISTRIBUTE_NONE, _) => len,
        (MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_DFLT_DARG) => len.div_ceil(processes),
        (MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_DFLT_DARG) => 1,
        (MPI_DISTRIBUTE_BLOCK | MPI_DISTRIBUTE_CYCLIC, _) => positive(darg, "a block's length")?,
        _ => return Err(error!(MPI_ERR_ARG, "{distribution} is not a distribution")),
    };
    let covers = distribution != MPI_DISTRIBUTE_BLOCK || block >= len.div_ceil(processes);
    ensure!(covers, MPI_ERR_ARG, "{processes} blocks of {block} do not cover {len} elements");
    Ok(block)
}

pub(crate) fn type_create_darray<N: Count>(
    size: c_int,
    rank: c_int,
    ndims: c_int,
    gsizes: Ptr<N>,
    distribs: Ptr<c_int>,
    dargs: Ptr<c_int>,
    psizes: Ptr<c_int>,
    order: c_int,
    old: MPI_Datatype,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    // The grid is row-major whatever the array's order is. This many processes lie in the
    // dimensions that have not been described yet.
    let mut remaining = positive(size, "the number of processes")?;
    ensure!((0..size).contains(&rank), MPI_ERR_RANK, "there is no rank {rank} among {size}");
    positive(ndims, "the number of dimensions")?;
    let lens = gsizes.array(ndims)?;
    let arrays = [distribs.array(ndims)?, dargs.array(ndims)?, psizes.array(ndims)?];
    let grid = arrays[2].iter().try_fold(1, |product: c_int, it| product.checked_mul(it.get()));
    ensure!(grid == Some(size), MPI_ERR_ARG, "the grid does not have {size} processes");
    let dimensions = dimensions(ndims, order, |at| {
        let [distribution, darg, processes] = arrays.map(|array| array[at].get());
        let len = positive(lens[at].get(), "an array's size")?;
        let processes = positive(processes, "the grid's size")?;
        let block = block_length(len, distribution, darg, processes)?;
        remaining /= processes;
        Ok(Distribution { len, block, processes, process: rank as usize / remaining % processes })
    })?;
    derive(old, new, |old| {
        let contents = Contents::new::<N>(MPI_COMBINER_DARRAY)
            .with_integers([size, rank, ndims])?
            .with_counts(lens.iter().map(Cell::get))?
            .with_integers(arrays.into_iter().flatten().map(Cell::get).chain([order]))?;
        Ok((old.darray(dimensions)?, contents))
    })
}

/// `N` says which form was called, since both have arguments of the same width.
fn resized<N: Count>(old: &Layout, lb: i64, extent: i64) -> Result<(Layout, Contents)> {
    let contents = Contents::new::<N>(MPI_COMBINER_RESIZED).with_addresses([lb, extent])?;
    Ok((old.resized(lb as isize, extent as isize)?, contents))
}

pub(crate) fn type_create_resized(
    old: MPI_Datatype,
    lb: MPI_Aint,
    extent: MPI_Aint,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| resized::<c_int>(old, lb, extent))
}

pub(crate) fn type_create_resized_c(
    old: MPI_Datatype,
    lb: MPI_Count,
    extent: MPI_Count,
    new: Ptr<MPI_Datatype>,
) -> Result<()> {
    derive(old, new, |old| resized::<MPI_Count>(old, lb, extent))
}

pub(crate) fn type_dup(handle: MPI_Datatype, new: Ptr<MPI_Datatype>) -> Result<()> {
    runtime::get()?;
    let (old, new) = (Datatype::find(handle)?, new.cell()?);
    let same = define(&old, |old| Ok((old.clone(), Contents::new::<c_int>(MPI_COMBINER_DUP))))?;
    let duplicate = Derived::create(same, old.is_committed())?;
    let copies = Datatype::find(duplicate)?;
    if let Err(error) = old.attributes().copy_to(handle, copies.attributes()) {
        let _ = copies.attributes().clear(duplicate);
        return copies.free_handle(duplicate).and(Err(error));
    }
    new.set(duplicate);
    Ok(())
}

pub(crate) fn type_create_f90_integer(range: c_int, new: Ptr<MPI_Datatype>) -> Result<()> {
    runtime::get()?;
    new.set(parameterized(MPI_COMBINER_F90_INTEGER, MPI_UNDEFINED, range)?)
}

pub(crate) fn type_create_f90_real(p: c_int, r: c_int, new: Ptr<MPI_Datatype>) -> Result<()> {
    runtime::get()?;
    new.set(parameterized(MPI_COMBINER_F90_REAL, p, r)?)
}

pub(crate) fn type_create_f90_complex(p: c_int, r: c_int, new: Ptr<MPI_Datatype>) -> Result<()> {
    runtime::get()?;
    new.set(parameterized(MPI_COMBINER_F90_COMPLEX, p, r)?)
}
