//! Reading and changing a status.

use crate::abi::*;
use crate::datatype::{Datatype, non_negative};
use crate::error::{Result, error};
use crate::pointer::Ptr;

pub(crate) fn get_count(
    status: Ptr<MPI_Status>,
    datatype: MPI_Datatype,
    count: Ptr<impl Count>,
) -> Result<()> {
    let (size, len) = (Datatype::find(datatype)?.layout().size(), status.get()?.len());
    let whole = len.is_multiple_of(size).then(|| len.checked_div(size).unwrap_or(0));
    count.set(Count::or_undefined(whole))
}

pub(crate) fn get_elements(
    status: Ptr<MPI_Status>,
    datatype: MPI_Datatype,
    count: Ptr<impl Count>,
) -> Result<()> {
    let datatype = Datatype::find(datatype)?;
    count.set(Count::or_undefined(datatype.definition().signature.scalars_in(status.get()?.len())))
}

pub(crate) fn test_cancelled(status: Ptr<MPI_Status>, flag: Ptr<c_int>) -> Result<()> {
    flag.set(status.get()?.is_cancelled().into())
}

pub(crate) fn status_get_source(status: Ptr<MPI_Status>, source: Ptr<c_int>) -> Result<()> {
    source.set(status.get()?.source)
}

pub(crate) fn status_get_tag(status: Ptr<MPI_Status>, tag: Ptr<c_int>) -> Result<()> {
    tag.set(status.get()?.tag)
}

pub(crate) fn status_get_error(status: Ptr<MPI_Status>, error: Ptr<c_int>) -> Result<()> {
    error.set(status.get()?.error)
}

pub(crate) fn status_set_source(status: Ptr<MPI_Status>, source: c_int) -> Result<()> {
    status.set(MPI_Status { source, ..status.get()? })
}

pub(crate) fn status_set_tag(status: Ptr<MPI_Status>, tag: c_int) -> Result<()> {
    status.set(MPI_Status { tag, ..status.get()? })
}

pub(crate) fn status_set_error(status: Ptr<MPI_Status>, error: c_int) -> Result<()> {
    status.set(MPI_Status { error, ..status.get()? })
}

pub(crate) fn status_set_cancelled(status: Ptr<MPI_Status>, flag: c_int) -> Result<()> {
    status.set(MPI_Status { cancelled: (flag != 0).into(), ..status.get()? })
}

pub(crate) fn status_set_elements(
    status: Ptr<MPI_Status>,
    datatype: MPI_Datatype,
    count: impl Count,
) -> Result<()> {
    let (datatype, count) = (Datatype::find(datatype)?, non_negative(count)?);
    let len = datatype.definition().signature.len_of(count).ok_or_else(|| {
        error!(MPI_ERR_COUNT, "no message of {datatype} has {count} basic elements")
    })?;
    status.set(MPI_Status { len: len.to_ne_bytes(), ..status.get()? })
}
