//! Events and their sources. The standard lets a library have none, and then no name, index or
//! handle of one is valid.

use super::{give_index, tool};
use crate::abi::*;
use crate::error::{Result, error};
use crate::pointer::Ptr;

fn no_index(index: c_int) -> Result<()> {
    tool().and(Err(error!(MPI_T_ERR_INVALID_INDEX, "there is no event or source {index}")))
}

fn no_handle() -> Result<()> {
    tool().and(Err(error!(MPI_T_ERR_INVALID_HANDLE, "no such event or registration")))
}

pub(crate) fn event_get_num(number: Ptr<c_int>) -> Result<()> {
    tool().and_then(|_| number.set(0))
}

pub(crate) use event_get_num as source_get_num;

pub(crate) fn event_get_index(name: Ptr<u8>, index: Ptr<c_int>) -> Result<()> {
    tool().and_then(|_| name.read_text())?;
    give_index(None, index)
}

/// Defines functions that fail on their first argument, and so use none of the others.
macro_rules! refuse {
    ($first:tt: $type:ty => $error:expr; $($name:ident($($rest:ty),*);)+) => {$(
        pub(crate) fn $name($first: $type, $(_: $rest),*) -> Result<()> {
            $error
        }
    )+};
}

refuse! {
    index: c_int => no_index(index);
    event_get_info(
        Ptr<u8>, Ptr<c_int>, Ptr<c_int>, Ptr<MPI_Datatype>, Ptr<MPI_Aint>, Ptr<c_int>,
        Ptr<MPI_T_enum>, Ptr<MPI_Info>, Ptr<u8>, Ptr<c_int>, Ptr<c_int>
    );
    event_handle_alloc(Address, MPI_Info, Ptr<Address>);
    source_get_info(
        Ptr<u8>, Ptr<c_int>, Ptr<u8>, Ptr<c_int>, Ptr<c_int>, Ptr<MPI_Count>, Ptr<MPI_Count>,
        Ptr<MPI_Info>
    );
    source_get_timestamp(Ptr<MPI_Count>);
}

refuse! {
    _: Address => no_handle();
    event_handle_free(Address, Address);
    event_handle_get_info(Ptr<MPI_Info>);
    event_handle_set_info(MPI_Info);
    event_register_callback(c_int, MPI_Info, Address, Address);
    event_callback_get_info(c_int, Ptr<MPI_Info>);
    event_callback_set_info(c_int, MPI_Info);
    event_set_dropped_handler(Address);
    event_read(c_int, Address);
    event_copy(Address);
    event_get_source(Ptr<c_int>);
    event_get_timestamp(Ptr<MPI_Count>);
}
