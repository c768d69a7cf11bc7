//! Owners of the library's objects.
//!
//! Each holds a share of whatever must outlive it, so they can be dropped in any order and are
//! destroyed in the one that verbs demands. Events are acknowledged as they are read, so no
//! destructor ever waits for one.

mod cm;
mod cq;
mod device;
mod qp;
mod region;
mod siw_workaround;
#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub(crate) use cm::{CmChannel, CmEvent, CmEventKind, CmId, ReadDepth};
pub(crate) use cq::{CompletionChannel, Cq};
pub(crate) use device::{Device, Domain, Fabric, Port, Rdma};
pub(crate) use qp::{Qp, QueueSizes, Request};
pub(crate) use region::{Mr, Window};

/// The outcome of a call that returns null and sets `errno`.
fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The outcome of a call that returns either -1 with `errno` set, or the error number itself.
/// Some drivers negate the number.
#[inline]
fn done(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}

/// An entry of a driver's table of operations.
fn provided<F>(operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::ErrorKind::Unsupported.into())
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}
