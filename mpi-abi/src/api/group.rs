//! Groups.

use std::cell::Cell;

use pml::Rank;

use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::group::Group;
use crate::object::Object;
use crate::pointer::Ptr;
use crate::runtime;

fn find(group: MPI_Group) -> Result<Group> {
    runtime::get().and_then(|_| Group::find(group))
}

fn list<'call>(count: c_int, items: Ptr<c_int>, width: i64) -> Result<&'call [Cell<c_int>]> {
    ensure!(count >= 0, MPI_ERR_ARG, "there cannot be {count} ranks");
    items.array(i64::from(count) * width)
}

pub(crate) fn group_size(group: MPI_Group, size: Ptr<c_int>) -> Result<()> {
    size.set(find(group)?.members().len() as c_int)
}

pub(crate) fn group_rank(group: MPI_Group, rank: Ptr<c_int>) -> Result<()> {
    rank.set(find(group)?.rank_of(runtime::get()?.rank()))
}

pub(crate) fn group_compare(one: MPI_Group, other: MPI_Group, result: Ptr<c_int>) -> Result<()> {
    result.set(find(one)?.compare(&find(other)?))
}

pub(crate) fn group_translate_ranks(
    from: MPI_Group,
    count: c_int,
    ranks: Ptr<c_int>,
    to: MPI_Group,
    translated: Ptr<c_int>,
) -> Result<()> {
    let (from, to) = (find(from)?, find(to)?);
    for (rank, out) in list(count, ranks, 1)?.iter().map(Cell::get).zip(translated.array(count)?) {
        out.set(if rank == MPI_PROC_NULL { rank } else { to.rank_of(from.member(rank.into())?) });
    }
    Ok(())
}

pub(crate) fn group_union(one: MPI_Group, other: MPI_Group, new: Ptr<MPI_Group>) -> Result<()> {
    let (one, other) = (find(one)?, find(other)?);
    Group::new(one.members().iter().copied().chain(other.without(&one))).give(new)
}

pub(crate) fn group_intersection(
    one: MPI_Group,
    other: MPI_Group,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    let (one, other) = (find(one)?, find(other)?);
    Group::new(one.members().iter().copied().filter(|&it| other.contains(it))).give(new)
}

pub(crate) fn group_difference(
    one: MPI_Group,
    other: MPI_Group,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    Group::new(find(one)?.without(&find(other)?)).give(new)
}

/// The members of `group` at `ranks`, in that order. It stops at the first rank that is invalid or
/// repeats, so a list cannot outgrow the group.
fn select(group: &Group, ranks: impl Iterator<Item = i64>) -> Result<Group> {
    let mut is_taken = vec![false; group.members().len()];
    let members = ranks.map(|rank| {
        let member = group.member(rank)?;
        let is_repeat = std::mem::replace(&mut is_taken[rank as usize], true);
        ensure!(!is_repeat, MPI_ERR_RANK, "rank {rank} is listed twice");
        Ok(member)
    });
    members.collect::<Result<Vec<Rank>>>().map(Group::new)
}

fn listed(group: &Group, count: c_int, ranks: Ptr<c_int>) -> Result<Group> {
    select(group, list(count, ranks, 1)?.iter().map(|rank| rank.get().into()))
}

fn in_ranges(group: &Group, count: c_int, ranges: Ptr<c_int>) -> Result<Group> {
    let ranges = list(count, ranges, 3)?.as_chunks().0.iter().map(|range: &[_; 3]| {
        let [first, last, stride] = range.each_ref().map(|it| i64::from(it.get()));
        let steps = (last - first).checked_div(stride).filter(|_| (last - first) * stride >= 0);
        let invalid =
            || error!(MPI_ERR_ARG, "a stride of {stride} does not lead from {first} to {last}");
        Ok((0..=steps.ok_or_else(invalid)?).map(move |step| first + step * stride))
    });
    select(group, ranges.collect::<Result<Vec<_>>>()?.into_iter().flatten())
}

pub(crate) fn group_incl(
    group: MPI_Group,
    count: c_int,
    ranks: Ptr<c_int>,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    listed(&find(group)?, count, ranks)?.give(new)
}

pub(crate) fn group_excl(
    group: MPI_Group,
    count: c_int,
    ranks: Ptr<c_int>,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    let group = find(group)?;
    Group::new(group.without(&listed(&group, count, ranks)?)).give(new)
}

pub(crate) fn group_range_incl(
    group: MPI_Group,
    count: c_int,
    ranges: Ptr<c_int>,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    in_ranges(&find(group)?, count, ranges)?.give(new)
}

pub(crate) fn group_range_excl(
    group: MPI_Group,
    count: c_int,
    ranges: Ptr<c_int>,
    new: Ptr<MPI_Group>,
) -> Result<()> {
    let group = find(group)?;
    Group::new(group.without(&in_ranges(&group, count, ranges)?)).give(new)
}

pub(crate) fn group_free(group: Ptr<MPI_Group>) -> Result<()> {
    find(group.get()?)?;
    Object::<Group>::free(group.get()?.0);
    group.set(MPI_GROUP_NULL)
}
