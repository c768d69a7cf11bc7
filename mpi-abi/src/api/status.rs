//! Reading and changing a status.

use crate::abi::*;
use crate::datatype::Datatype;
use crate::error::Result;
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

pub(crate) fn test_cancelled(status: Ptr<MPI_Status>, flag: Ptr<c_int>) -> Result<()> {
    flag.set(status.get()?.is_cancelled().into())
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
