//! The collective workloads. On every step each rank writes its input and reads its result.
//!
//! `xtask/src/bench/collectives.h` is the same for any MPI.

use std::time::Duration;

use anyhow::{Result, ensure};
use coll::Group;
use coll::op::Sum;
use pml::bytemuck::cast_slice_mut;
use pml::{Holder, Rank, Worker};

use super::comm::{Comm, Mode};
use super::data::{Buffer, LINE, WRONG, verify_lines};
use super::row::{Kind, Row};

/// The row's size is the bytes in the vector, or in each block.
pub(super) fn time<'w, M: Mode>(
    (comm, world): (Comm<'w, M>, &mut Group<&'w Worker<M>>),
    (outgoing, incoming): (&mut Buffer, &mut Buffer),
    Row { kind, size }: Row,
    steps: u64,
) -> Result<Duration> {
    let all = world.size() as usize * size;
    let out = outgoing.reserve(if kind == Kind::Alltoall { all } else { size })?;
    let into = incoming.reserve(if matches!(kind, Kind::Alltoall | Kind::Allgather) {
        all
    } else {
        size
    })?;
    let began = comm.start()?;
    (0..steps).try_for_each(|number| step(world, kind, out, into, (comm.run + number) as u8))?;
    // Rank 0 may be done with its part long before the others.
    comm.barrier()?;
    Ok(began.elapsed())
}

#[inline]
fn step(
    world: &mut Group<impl Holder>,
    kind: Kind,
    out: &mut [u8],
    into: &mut [u8],
    stamp: u8,
) -> Result<()> {
    let (rank, ranks) = (world.rank().0 as usize, world.size() as usize);
    let stamped = |offset: usize| stamp.wrapping_add(offset as u8);
    match kind {
        Kind::Barrier => Ok(world.barrier()?),
        Kind::Bcast if rank == 0 => {
            into.fill(stamp);
            Ok(world.broadcast(into, Rank(0))?)
        }
        Kind::Bcast => {
            world.broadcast(into, Rank(0))?;
            verify_lines(into, stamp)
        }
        Kind::Allgather => {
            out.fill(stamped(rank));
            world.all_gather(&*out, into)?;
            into.chunks(out.len())
                .enumerate()
                .try_for_each(|(from, it)| verify_lines(it, stamped(from)))
        }
        Kind::Alltoall => {
            let len = out.len() / ranks;
            out.chunks_mut(len)
                .enumerate()
                .for_each(|(to, it)| it.fill(stamped(rank * ranks + to)));
            world.all_to_all(&*out, into)?;
            let verify = |(from, block)| verify_lines(block, stamped(from * ranks + rank));
            into.chunks(len).enumerate().try_for_each(verify)
        }
        _ => sum(world, kind, cast_slice_mut(out), cast_slice_mut(into), stamp.into()),
    }
}

/// Rank `r` contributes `stamp + r` everywhere, so that the sum is exact in any order.
#[inline]
fn sum(
    world: &mut Group<impl Holder>,
    kind: Kind,
    out: &mut [f32],
    into: &mut [f32],
    stamp: u32,
) -> Result<()> {
    let (Rank(rank), ranks) = (world.rank(), world.size());
    out.fill((stamp + rank) as f32);
    match kind {
        Kind::Allreduce => world.all_reduce(&*out, into, Sum)?,
        _ => world.reduce(&*out, into, Sum, Rank(0))?,
    }
    if kind == Kind::Allreduce || rank == 0 {
        let total = ((ranks * stamp + ranks * (ranks - 1) / 2) as f32).to_bits();
        let lines = into.iter().step_by(LINE / size_of::<f32>());
        ensure!(lines.fold(0, |wrong, it| wrong | (it.to_bits() ^ total)) == 0, WRONG);
    }
    Ok(())
}
