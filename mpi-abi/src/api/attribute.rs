//! Attributes of communicators.

use crate::abi::*;
use crate::attribute::Keyval;
use crate::error::Result;
use crate::pointer::Ptr;
use crate::runtime;

/// The attributes that every communicator has. `None` is for one that the standard leaves optional.
static PREDEFINED: [(c_int, Option<c_int>); 7] = [
    (MPI_TAG_UB, Some(c_int::MAX)),
    (MPI_IO, Some(MPI_ANY_SOURCE)),
    (MPI_HOST, Some(MPI_PROC_NULL)),
    (MPI_WTIME_IS_GLOBAL, Some(0)),
    (MPI_LASTUSEDCODE, Some(MPI_ERR_LASTCODE)),
    (MPI_APPNUM, None),
    (MPI_UNIVERSE_SIZE, None),
];

pub(crate) fn comm_create_keyval(
    copy: Address,
    delete: Address,
    keyval: Ptr<c_int>,
    state: Address,
) -> Result<()> {
    runtime::get()?;
    keyval.cell()?.set(Keyval::create(copy, delete, state)?);
    Ok(())
}

pub(crate) fn comm_free_keyval(keyval: Ptr<c_int>) -> Result<()> {
    runtime::get()?;
    Keyval::free(keyval.get()?)?;
    keyval.set(MPI_KEYVAL_INVALID)
}

pub(crate) fn comm_set_attr(comm: MPI_Comm, keyval: c_int, value: Address) -> Result<()> {
    runtime::get()?.comm(comm)?.attributes.set(comm, Keyval::find(keyval)?, value)
}

pub(crate) fn comm_get_attr(
    comm: MPI_Comm,
    keyval: c_int,
    value: Address,
    flag: Ptr<c_int>,
) -> Result<()> {
    let (comm, out) = (runtime::get()?.comm(comm)?, value.cast().cell()?);
    let found = match PREDEFINED.iter().find(|(key, _)| *key == keyval) {
        Some((_, value)) => value.as_ref().map(|value| Address::of(value)),
        None => comm.attributes.get(&*Keyval::find(keyval)?),
    };
    flag.set(found.inspect(|&value| out.set(value)).is_some().into())
}

pub(crate) fn comm_delete_attr(comm: MPI_Comm, keyval: c_int) -> Result<()> {
    runtime::get()?.comm(comm)?.attributes.delete(comm, &*Keyval::find(keyval)?)
}
