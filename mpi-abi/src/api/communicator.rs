//! Communicators and groups.

use crate::abi::*;
use crate::collective::Call;
use crate::comm::{Comm, CommRef};
use crate::error::{Result, ensure, error};
use crate::group::Group;
use crate::object::{Object, Vacant};
use crate::pointer::Ptr;
use crate::{runtime, token};

fn find(comm: MPI_Comm) -> Result<CommRef> {
    runtime::get()?.comm(comm)
}

pub(crate) fn comm_rank(comm: MPI_Comm, rank: Ptr<c_int>) -> Result<()> {
    rank.set(find(comm)?.rank() as c_int)
}

pub(crate) fn comm_size(comm: MPI_Comm, size: Ptr<c_int>) -> Result<()> {
    size.set(find(comm)?.size() as c_int)
}

pub(crate) fn comm_test_inter(comm: MPI_Comm, flag: Ptr<c_int>) -> Result<()> {
    find(comm).and_then(|_| flag.set(0))
}

pub(crate) fn comm_set_errhandler(comm: MPI_Comm, handler: MPI_Errhandler) -> Result<()> {
    let comm = find(comm)?;
    let known = [MPI_ERRORS_ARE_FATAL, MPI_ERRORS_ABORT, MPI_ERRORS_RETURN].contains(&handler);
    ensure!(known, MPI_ERR_ERRHANDLER, "{:#x} is not an error handler", handler.0);
    comm.set_handler(handler);
    Ok(())
}

/// Gives the program its part of `comm`, once `prepare` has accepted the parent and that part.
fn split(
    comm: MPI_Comm,
    color: c_int,
    key: c_int,
    newcomm: Ptr<MPI_Comm>,
    prepare: impl FnOnce(&Comm, &Comm) -> Result<()>,
) -> Result<()> {
    newcomm.set_unless_null(MPI_COMM_NULL);
    let call = Call::new(comm)?;
    let slot = (|| {
        let is_valid = color >= 0 || color == MPI_UNDEFINED;
        ensure!(is_valid, MPI_ERR_ARG, "the colour {color} is negative");
        newcomm.cell().and_then(|_| Vacant::new())
    })();
    let slot = slot.map_err(|error| call.abstain_from_split(error))?;
    let split = call.comm.in_group(|group| group.split(color.try_into().ok(), key))?;
    let Some(group) = split? else { return Ok(()) };
    let new = CommRef::share(slot.fill(Comm::new(group, call.comm.handler())));
    let handle = MPI_Comm(new.object().handle());
    if let Err(error) = prepare(&call.comm, &new) {
        // The other members may have been given theirs.
        new.revoke_for(&error);
        let _ = new.attributes.clear(handle);
        drop(new.free_handle());
        return Err(error);
    }
    newcomm.set(handle)
}

pub(crate) fn comm_split(
    comm: MPI_Comm,
    color: c_int,
    key: c_int,
    newcomm: Ptr<MPI_Comm>,
) -> Result<()> {
    split(comm, color, key, newcomm, |_, _| Ok(()))
}

pub(crate) fn comm_dup(comm: MPI_Comm, newcomm: Ptr<MPI_Comm>) -> Result<()> {
    split(comm, 0, 0, newcomm, |old, new| old.attributes.copy_to(comm, &new.attributes))
}

pub(crate) fn comm_free(handle: Ptr<MPI_Comm>) -> Result<()> {
    let (worker, comm) = runtime::enter(handle.get()?)?;
    if [MPI_COMM_WORLD, MPI_COMM_SELF].contains(&handle.get()?) {
        return Err(error!(MPI_ERR_COMM, "a predefined communicator cannot be freed")
            .with_handler(comm.handler()));
    }
    comm.attributes.clear(handle.get()?).map_err(|error| error.with_handler(comm.handler()))?;
    comm.revoke_if_failed();
    token::retire(worker, &comm);
    handle.set(MPI_COMM_NULL)
}

pub(crate) fn comm_compare(first: MPI_Comm, second: MPI_Comm, result: Ptr<c_int>) -> Result<()> {
    let (one, other) = (find(first)?, find(second)?);
    result.set(match (&one.group, &other.group) {
        _ if first == second => MPI_IDENT,
        (one, other) if one == other => MPI_CONGRUENT,
        (one, other) if one.has_same_members(other) => MPI_SIMILAR,
        _ => MPI_UNEQUAL,
    })
}

pub(crate) fn comm_group(comm: MPI_Comm, group: Ptr<MPI_Group>) -> Result<()> {
    let comm = find(comm)?;
    group.cell()?.set(MPI_Group(Object::new(comm.group.clone())?.handle()));
    Ok(())
}

pub(crate) fn group_translate_ranks(
    from: MPI_Group,
    count: c_int,
    ranks: Ptr<c_int>,
    to: MPI_Group,
    translated: Ptr<c_int>,
) -> Result<()> {
    runtime::get()?;
    let (from, to) = (Group::find(from)?, Group::find(to)?);
    ensure!(count >= 0, MPI_ERR_ARG, "there cannot be {count} ranks");
    for (rank, out) in ranks.array(count)?.iter().map(|it| it.get()).zip(translated.array(count)?) {
        out.set(match from.members().get(rank as usize) {
            Some(&process) => to.rank_of(process),
            None if rank == MPI_PROC_NULL => rank,
            None => return Err(error!(MPI_ERR_RANK, "there is no rank {rank} in the group")),
        });
    }
    Ok(())
}

pub(crate) fn group_free(group: Ptr<MPI_Group>) -> Result<()> {
    runtime::get()?;
    Group::find(group.get()?)?;
    Object::<Group>::free(group.get()?.0);
    group.set(MPI_GROUP_NULL)
}
