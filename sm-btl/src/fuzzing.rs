//! Lets a fuzz target stand between two endpoints.

use std::os::fd::OwnedFd;

use crate::SmBtl;
use crate::control::sockets;

/// Takes the next initiator's socket, if there is one, before `endpoint` sees it.
pub fn intercept(endpoint: &mut SmBtl) -> Option<OwnedFd> {
    endpoint.sockets.accept().expect("accepting")
}

/// A socket to the listener of `endpoint`.
pub fn dial(endpoint: &SmBtl) -> OwnedFd {
    sockets::dial(endpoint.address.instance).expect("dialling")
}
