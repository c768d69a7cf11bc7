//! Cartesian topologies.

use std::cell::Cell;

use coll::{Axis, Grid};
use pml::Rank;

use crate::abi::*;
use crate::comm::Comm;
use crate::creation::Creation;
use crate::error::{Result, ensure, error};
use crate::pointer::Ptr;
use crate::runtime;
use crate::topology::{Shape, Topology};

fn grid_of(comm: &Comm) -> Result<&Grid> {
    match comm.topology.as_deref().map(|it| &it.shape) {
        Some(Shape::Cartesian(grid)) => Ok(grid),
        _ => Err(error!(MPI_ERR_TOPOLOGY, "the communicator has no Cartesian topology")),
    }
}

fn dimensions<'call>(count: c_int, values: Ptr<c_int>) -> Result<&'call [Cell<c_int>]> {
    ensure!(count >= 0, MPI_ERR_DIMS, "there cannot be {count} dimensions");
    values.array(count)
}

/// A grid for some of the ranks of `comm`.
fn read_grid(comm: &Comm, count: c_int, lens: Ptr<c_int>, periods: Ptr<c_int>) -> Result<Grid> {
    comm.check_intra()?;
    let axes = dimensions(count, lens)?.iter().zip(periods.array(count)?).map(|(len, period)| {
        let len = len.get();
        ensure!(len > 0, MPI_ERR_DIMS, "a dimension cannot have {len} ranks");
        Ok(Axis { len: len as u32, is_periodic: period.get() != 0 })
    });
    let (grid, size) = (Grid::new(axes.collect::<Result<Vec<_>>>()?), comm.size());
    let too_large = || error!(MPI_ERR_ARG, "the grid is larger than the communicator of {size}");
    grid.filter(|grid| grid.size() as usize <= size).ok_or_else(too_large)
}

pub(crate) fn dims_create(size: c_int, count: c_int, lens: Ptr<c_int>) -> Result<()> {
    ensure!(size > 0, MPI_ERR_ARG, "a grid cannot have {size} ranks");
    let (free, given): (Vec<_>, Vec<_>) =
        dimensions(count, lens)?.iter().partition(|it| it.get() == 0);
    let divide = |rest: c_int, len: c_int| (len > 0 && rest % len == 0).then(|| rest / len);
    let rest = given.into_iter().map(Cell::get).try_fold(size, divide);
    let misfit =
        || error!(MPI_ERR_DIMS, "no grid of {size} ranks has the dimensions that are given");
    let rest = rest.filter(|&rest| rest == 1 || !free.is_empty()).ok_or_else(misfit)?;
    free.iter()
        .zip(Grid::balance(rest as u32, free.len()))
        .for_each(|(out, len)| out.set(len as c_int));
    Ok(())
}

/// Ranks keep their numbers, as the standard allows even with `reorder`.
pub(crate) fn cart_create(
    comm: MPI_Comm,
    count: c_int,
    lens: Ptr<c_int>,
    periods: Ptr<c_int>,
    _reorder: c_int,
    new: Ptr<MPI_Comm>,
) -> Result<()> {
    let (creation, grid) =
        Creation::begin(comm, new, |comm| read_grid(comm, count, lens, periods))?;
    let is_member = creation.parent.rank() < grid.size() as usize;
    creation.split_with_topology(is_member.then_some(0), |me| Topology::cartesian(grid, me))
}

pub(crate) fn cart_sub(comm: MPI_Comm, kept: Ptr<c_int>, new: Ptr<MPI_Comm>) -> Result<()> {
    let (creation, (slice, colour)) = Creation::begin(comm, new, |comm| {
        let grid = grid_of(comm)?;
        let kept = kept.array(grid.axes().len() as i64)?;
        Ok(grid.slice(Rank(comm.rank() as u32), |axis| kept[axis].get() != 0))
    })?;
    creation.split_with_topology(Some(colour), |me| Topology::cartesian(slice, me))
}

pub(crate) fn cart_map(
    comm: MPI_Comm,
    count: c_int,
    lens: Ptr<c_int>,
    periods: Ptr<c_int>,
    rank: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let size = read_grid(&comm, count, lens, periods)?.size() as usize;
    rank.set(Count::or_undefined(Some(comm.rank()).filter(|&rank| rank < size)))
}

pub(crate) fn cartdim_get(comm: MPI_Comm, count: Ptr<c_int>) -> Result<()> {
    count.set(grid_of(&*runtime::comm(comm)?)?.axes().len() as c_int)
}

/// Stores one value for each axis of `grid`.
fn store(
    grid: &Grid,
    room: c_int,
    out: Ptr<c_int>,
    values: impl Iterator<Item = u32>,
) -> Result<()> {
    let count = grid.axes().len() as c_int;
    ensure!(room >= count, MPI_ERR_ARG, "there is room for {room} of {count} dimensions");
    out.store(room, values.map(|value| value as c_int))
}

pub(crate) fn cart_get(
    comm: MPI_Comm,
    room: c_int,
    lens: Ptr<c_int>,
    periods: Ptr<c_int>,
    coordinates: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let grid = grid_of(&comm)?;
    store(grid, room, lens, grid.axes().iter().map(|axis| axis.len))?;
    store(grid, room, periods, grid.axes().iter().map(|axis| axis.is_periodic.into()))?;
    store(grid, room, coordinates, grid.coordinates(Rank(comm.rank() as u32)).into_iter())
}

pub(crate) fn cart_coords(comm: MPI_Comm, rank: c_int, room: c_int, out: Ptr<c_int>) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let grid = grid_of(&comm)?;
    store(grid, room, out, grid.coordinates(comm.check_rank(rank)?).into_iter())
}

pub(crate) fn cart_rank(comm: MPI_Comm, coordinates: Ptr<c_int>, rank: Ptr<c_int>) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let grid = grid_of(&comm)?;
    let found =
        grid.rank(coordinates.array(grid.axes().len() as i64)?.iter().map(|it| it.get().into()));
    let outside =
        || error!(MPI_ERR_ARG, "a coordinate is outside a dimension that is not periodic");
    rank.set(found.ok_or_else(outside)?.0 as c_int)
}

pub(crate) fn cart_shift(
    comm: MPI_Comm,
    axis: c_int,
    distance: c_int,
    source: Ptr<c_int>,
    dest: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let (grid, me) = (grid_of(&comm)?, Rank(comm.rank() as u32));
    ensure!((axis as usize) < grid.axes().len(), MPI_ERR_ARG, "the grid has no dimension {axis}");
    let at = |far| grid.shift(me, axis as usize, far).map_or(MPI_PROC_NULL, |it| it.0 as c_int);
    source.set(at(-i64::from(distance))).and(dest.set(at(distance.into())))
}
