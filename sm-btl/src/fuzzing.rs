//! Lets a fuzz target stand between two endpoints.

use std::os::fd::OwnedFd;

use crate::{SmBtl, switchboard};

/// Takes the next caller's socket before `endpoint` sees it.
pub fn intercept(endpoint: &mut SmBtl) -> OwnedFd {
    endpoint.switchboard.accept().expect("accepting").expect("a caller")
}

/// A socket to the listener of `endpoint`.
pub fn dial(endpoint: &SmBtl) -> OwnedFd {
    switchboard::dial(&endpoint.address.name).expect("dialling")
}
