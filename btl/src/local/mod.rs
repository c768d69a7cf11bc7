//! A transport between endpoints in one process: a reference, and a network for simulations.
//!
//! Nothing happens behind the caller's back, so one thread that drives every endpoint gets the
//! same events on every run. An endpoint takes a descriptor only when first asked for it, and
//! keeps nothing for a peer never contacted. One lock guards a whole network.

mod endpoint;
mod hub;
mod rma;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, ErrorKind, Identity, Limits, Result};
pub use endpoint::Local;
use hub::Hub;

/// What the connections of a [`Network`] are like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// What every connection reports. By default every length is 8 KiB.
    pub limits: Limits,
    /// How many messages a peer may have unread before a send to it is busy. By default 16.
    pub window: usize,
    /// Whether endpoints have [`Rma`](crate::Rma), as they do by default. It is exact to the
    /// byte, and declines all but host memory.
    pub rma: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { limits: Limits::new(8 << 10), window: 16, rma: true }
    }
}

/// Joins the endpoints opened from it. Clones are the same network.
#[derive(Debug, Clone)]
pub struct Network(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: Config,
    hub: Mutex<Hub>,
    /// Stands in for the descriptor of an endpoint that can get none.
    always_readable: OwnedFd,
}

impl Network {
    /// A network with no endpoints.
    ///
    /// # Errors
    ///
    /// The window is 0, `max_message` is below [`Limits::MIN_MESSAGE`], or no descriptor is left.
    pub fn new(config: Config) -> Result<Self> {
        if config.window == 0 || config.limits.max_message < Limits::MIN_MESSAGE {
            let least = Limits::MIN_MESSAGE;
            let message = format!("a window must hold at least one message of {least} bytes");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let always_readable = eventfd(1, EventfdFlags::CLOEXEC)
            .map_err(|error| Error::os("creating an eventfd", error))?;
        Ok(Self(Arc::new(Shared { config, hub: Mutex::default(), always_readable })))
    }

    /// A new endpoint. Dropping it unclosed is its death.
    ///
    /// # Errors
    ///
    /// The kernel gave no random key.
    pub fn open(&self, identity: Identity) -> Result<Local> {
        Local::open(self.clone(), identity)
    }

    fn hub(&self) -> MutexGuard<'_, Hub> {
        // Endpoints are dropped while a test unwinds, and must not panic again.
        self.0.hub.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
