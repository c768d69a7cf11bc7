//! Who an endpoint is, and who may talk to it.

use std::collections::TryReserveError;
use std::fmt;

use crate::{Error, ErrorKind, Result};

/// An endpoint's number. The caller numbers all endpoints that may meet, densely from zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub u32);

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.0)
    }
}

/// An endpoint's place among its peers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The number under which this endpoint appears in its peers' events.
    pub me: Peer,
    /// Every peer's number is below this. A connection from any other number is refused.
    pub peers: u32,
}

impl Identity {
    /// Endpoint `me`, among those whose numbers are below `peers`.
    pub const fn new(me: Peer, peers: u32) -> Self {
        Self { me, peers }
    }

    /// Whether `peer` is a valid number for some other endpoint.
    pub fn admits(&self, peer: Peer) -> bool {
        peer.0 < self.peers && peer != self.me
    }
}

/// The random key that an endpoint puts in its address and demands of whoever connects.
///
/// Addresses travel only inside a job, so the key keeps out strangers and earlier runs alike,
/// and the ranks need not agree on anything before they open their transports.
#[derive(Clone, Copy, Eq)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    /// A fresh key from the kernel's generator.
    pub fn random() -> Result<Self> {
        let mut key = [0; 16];
        // Requests of up to 256 bytes are never cut short.
        rustix::io::retry_on_intr(|| {
            rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())
        })
        .map_err(|error| Error::os("drawing a random key", error))?;
        Ok(Self(key))
    }
}

impl PartialEq for Secret {
    /// Takes the same time wherever the keys differ.
    fn eq(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0) == 0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Names one boot of one kernel. Containers on a host share it; cloned hosts do not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostId(pub [u8; 16]);

impl HostId {
    /// The running kernel's boot id.
    pub fn current() -> Result<Self> {
        const PATH: &str = "/proc/sys/kernel/random/boot_id";
        let text = std::fs::read_to_string(PATH)
            .map_err(|error| Error::os(format_args!("reading {PATH}"), error))?;
        u128::from_str_radix(&text.trim().replace('-', ""), 16)
            .map(|id| Self(id.to_be_bytes()))
            .map_err(|_| Error::new(ErrorKind::System, format!("{PATH} holds no UUID")))
    }
}

/// State for each peer in use, found by one array look-up. Any other peer costs at most a pointer.
#[derive(Debug)]
pub struct PeerMap<T>(Vec<Option<Box<T>>>);

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PeerMap<T> {
    /// The state of `peer`, if it has any.
    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&T> {
        self.0.get(peer.0 as usize)?.as_deref()
    }

    /// The state of `peer`, if it has any.
    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut T> {
        self.0.get_mut(peer.0 as usize)?.as_deref_mut()
    }

    /// The state of `peer`, made now if it has none. The map grows to reach `peer`, so check a
    /// number from the wire with [`Identity::admits`] first.
    pub fn get_or_insert_with(&mut self, peer: Peer, make: impl FnOnce() -> T) -> &mut T {
        let index = peer.0 as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].get_or_insert_with(|| Box::new(make()))
    }

    /// As [`get_or_insert_with`](Self::get_or_insert_with), which aborts where this fails: when
    /// memory has run out. `make` has not run then.
    pub fn try_get_or_insert_with(
        &mut self,
        peer: Peer,
        make: impl FnOnce() -> T,
    ) -> Result<&mut T, TryReserveError> {
        let index = peer.0 as usize;
        if index >= self.0.len() {
            self.0.try_reserve(index + 1 - self.0.len())?;
            self.0.resize_with(index + 1, || None);
        }
        match &mut self.0[index] {
            Some(state) => Ok(state),
            vacant => {
                // Stable Rust has no fallible `Box::new`, so this allocates through a `Vec`.
                let mut one = Vec::new();
                one.try_reserve_exact(1)?;
                one.push(make());
                let state = Box::into_raw(one.into_boxed_slice()).cast::<T>();
                // SAFETY: a slice of one `T` has the layout of a `T`, and the box is ours.
                Ok(vacant.insert(unsafe { Box::from_raw(state) }))
            }
        }
    }

    /// Takes the state of `peer` out.
    pub fn remove(&mut self, peer: Peer) -> Option<Box<T>> {
        self.0.get_mut(peer.0 as usize)?.take()
    }

    /// Every peer that has state. This walks the whole map: keep it off the fast path.
    pub fn iter(&self) -> impl Iterator<Item = (Peer, &T)> {
        (0..).zip(&self.0).filter_map(|(index, state)| Some((Peer(index), state.as_deref()?)))
    }

    /// As [`iter`](Self::iter), for changing the states.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Peer, &mut T)> {
        let states = (0..).zip(&mut self.0);
        states.filter_map(|(index, state)| Some((Peer(index), state.as_deref_mut()?)))
    }
}
