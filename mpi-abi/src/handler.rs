//! Error handlers, and raising an error.

use std::mem::transmute;
use std::sync::Mutex;

use crate::abi::*;
use crate::error::{Error, Handler, Result, ensure};
use crate::object::{Object, pooled};
use crate::runtime;
use crate::threads::lock;

type Callback = unsafe extern "C" fn(&mut MPI_Comm, &mut c_int, ...);

/// An `MPI_Comm_errhandler_function`. Each has one handle, which lasts as long as the process, so
/// that a communicator or an error can keep it without counting.
struct UserHandler(Address);

pooled!(UserHandler);

pub(crate) fn create(function: Address) -> Result<MPI_Errhandler> {
    static CREATING: Mutex<()> = Mutex::new(());
    ensure!(function != Address(0), MPI_ERR_ARG, "the function is null");
    let _guard = lock(&CREATING);
    let known = Object::<UserHandler>::all().into_iter().find(|it| (**it).0 == function);
    Ok(MPI_Errhandler(known.map_or_else(|| Object::new(UserHandler(function)), Ok)?.handle()))
}

pub(crate) fn check(handler: MPI_Errhandler) -> Result<MPI_Errhandler> {
    let is_known = [MPI_ERRORS_ARE_FATAL, MPI_ERRORS_ABORT, MPI_ERRORS_RETURN].contains(&handler)
        || Object::<UserHandler>::find(handler.0).is_some();
    ensure!(is_known, MPI_ERR_ERRHANDLER, "{:#x} is not an error handler", handler.0);
    Ok(handler)
}

/// Ends the job, or returns the code for `function` to return. An error with no valid communicator
/// belongs to `MPI_COMM_SELF`.
#[cold]
#[inline(never)]
pub(crate) fn raise(error: Error, function: &str, comm: MPI_Comm) -> c_int {
    let handler = error.handler().or_else(|| {
        let runtime = runtime::get().ok()?;
        Some(runtime.comm(comm).or_else(|_| runtime.comm(MPI_COMM_SELF)).ok()?.handler())
    });
    let Some(Handler { mut comm, handler }) = handler.filter(|it| !it.is_fatal()) else {
        runtime::abort(error.code().clamp(1, 125), &format!("{function}: {error}"))
    };
    let code = error.into_code(function);
    if let Some(user) = Object::<UserHandler>::find(handler.0) {
        // SAFETY: the program gave this as an `MPI_Comm_errhandler_function`.
        unsafe { transmute::<*mut u8, Callback>((*user).0.as_ptr())(&mut comm, &mut { code }) };
    }
    code
}
