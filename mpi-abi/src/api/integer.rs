//! Converting handles to integers and back.

use crate::abi::*;
use crate::integers;

macro_rules! conversions {
    ($($handle:ident: $to:ident, $from:ident;)+) => {$(
        pub(crate) fn $to(handle: $handle) -> c_int {
            integers::of_handle(handle.0)
        }

        pub(crate) fn $from(number: c_int) -> $handle {
            $handle(integers::handle(number))
        }
    )+};
}

conversions! {
    MPI_Comm: comm_toint, comm_fromint;
    MPI_Datatype: type_toint, type_fromint;
    MPI_Errhandler: errhandler_toint, errhandler_fromint;
    MPI_File: file_toint, file_fromint;
    MPI_Group: group_toint, group_fromint;
    MPI_Info: info_toint, info_fromint;
    MPI_Message: message_toint, message_fromint;
    MPI_Op: op_toint, op_fromint;
    MPI_Request: request_toint, request_fromint;
    MPI_Session: session_toint, session_fromint;
    MPI_Win: win_toint, win_fromint;
}
