//! The exported functions, generated from `abi/functions.txt`, and the wrappers that turn
//! their errors and panics into what C expects.

#![expect(non_snake_case, reason = "the standard's names")]
#![expect(clippy::redundant_closure, reason = "generated alike for any number of arguments")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::*;
use crate::error::{Error, Result, error};
use crate::pointer::Ptr;
use crate::runtime;

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// Runs `work`, and raises its error or its panic on `comm`.
#[inline(always)]
fn guard(function: &str, comm: MPI_Comm, work: impl FnOnce() -> Result<()>) -> c_int {
    match catch_panic(work) {
        Ok(()) => MPI_SUCCESS,
        Err(error) => raise(error, function, comm),
    }
}

/// The tool interface has no error handlers, and classes of its own.
fn guard_tool(work: impl FnOnce() -> Result<()>) -> c_int {
    match catch_panic(work).map_err(|error| error.class()) {
        Ok(()) => MPI_SUCCESS,
        Err(class @ MPI_T_ERR_CANNOT_INIT..) => class,
        Err(MPI_ERR_ARG) => MPI_T_ERR_INVALID,
        Err(_) => MPI_T_ERR_NOT_ACCESSIBLE,
    }
}

#[inline(always)]
fn catch_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    #[cold]
    fn panicked(payload: Box<dyn Any + Send>) -> Error {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        error!(MPI_ERR_INTERN, "a bug in Tagwire: {text}")
    }
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(panicked(payload)))
}

/// Ends the job, or returns the code for `function` to return. An error with no valid communicator
/// belongs to `MPI_COMM_SELF`.
#[cold]
#[inline(never)]
fn raise(error: Error, function: &str, comm: MPI_Comm) -> c_int {
    let handler = error.handler().or_else(|| {
        let runtime = runtime::get().ok()?;
        Some(runtime.comm(comm).or_else(|_| runtime.comm(MPI_COMM_SELF)).ok()?.handler())
    });
    if handler != Some(MPI_ERRORS_RETURN) {
        abort(error, function);
    }
    error.into_code(function)
}

fn abort(error: Error, function: &str) -> ! {
    runtime::abort(error.class().clamp(1, 125), &format!("{function}: {error}"))
}

fn not_implemented() -> Error {
    error!(MPI_ERR_UNSUPPORTED_OPERATION, "Tagwire does not implement this function")
}

#[inline(never)]
fn unsupported(function: &str, comm: MPI_Comm) -> c_int {
    raise(not_implemented(), function, comm)
}

/// A function that converts a handle cannot return an error, and any answer would be wrong.
fn unsupported_conversion(function: &str) -> ! {
    abort(not_implemented(), function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        let error = catch_panic(|| panic!("{} apples", 3)).unwrap_err();
        assert_eq!(error.class(), MPI_ERR_INTERN);
        assert!(error.to_string().contains("3 apples"), "{error}");
    }
}
