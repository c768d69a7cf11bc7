//! The exported functions, generated from `abi/functions.txt`, and the doors that they go through.

#![expect(clippy::redundant_closure, reason = "generated alike for any number of arguments")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;
use crate::error::{Error, Result, error};

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// Runs `work`, and raises its error or its panic on `comm`.
#[inline(always)]
fn enter(function: &str, comm: MPI_Comm, work: impl FnOnce() -> Result<()>) -> c_int {
    match contain(work) {
        Ok(()) => MPI_SUCCESS,
        Err(error) => error.raise(function, comm),
    }
}

/// The tool interface has no error handlers, and classes of its own.
fn enter_tool(work: impl FnOnce() -> Result<()>) -> c_int {
    match contain(work).map_err(|error| error.class()) {
        Ok(()) => MPI_SUCCESS,
        Err(class @ MPI_T_ERR_CANNOT_INIT..) => class,
        Err(MPI_ERR_ARG) => MPI_T_ERR_INVALID,
        Err(_) => MPI_T_ERR_NOT_ACCESSIBLE,
    }
}

#[inline(always)]
fn contain(work: impl FnOnce() -> Result<()>) -> Result<()> {
    #[cold]
    fn panicked(payload: Box<dyn Any + Send>) -> Error {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        error!(MPI_ERR_INTERN, "a bug in Tagwire: {text}")
    }
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(panicked(payload)))
}

fn not_implemented() -> Error {
    error!(MPI_ERR_UNSUPPORTED_OPERATION, "Tagwire does not implement this function")
}

#[inline(never)]
fn unsupported(function: &str, comm: MPI_Comm) -> c_int {
    not_implemented().raise(function, comm)
}

/// A function that converts a handle cannot return an error, and any answer would be wrong.
fn unsupported_conversion(function: &str) -> ! {
    not_implemented().abort(function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        let error = contain(|| panic!("{} apples", 3)).unwrap_err();
        assert_eq!(error.class(), MPI_ERR_INTERN);
        assert!(error.to_string().contains("3 apples"), "{error}");
    }
}
