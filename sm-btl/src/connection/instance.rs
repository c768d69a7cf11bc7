//! Telling apart the endpoints that use one peer number, one after another.

use std::time::SystemTime;

use btl::{Result, Secret};
use bytemuck::{Pod, Zeroable};
use rustix::net::SocketAddrUnix;

/// Identifies one endpoint, and names its sockets. Anyone on the host can list those names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct InstanceId {
    opened: [u8; 8],
    random: [u8; 8],
}

impl InstanceId {
    pub(crate) fn new() -> Result<Self> {
        let [random, _] = bytemuck::cast(Secret::random()?.0);
        Ok(Self { opened: wall_time().to_be_bytes(), random })
    }

    /// The name of the stream socket that takes hellos.
    pub(crate) fn listener(self) -> SocketAddrUnix {
        self.name(b"tagwire-sm-")
    }

    /// The name of the datagram socket that takes wake-ups.
    pub(crate) fn wakeups(self) -> SocketAddrUnix {
        self.name(b"tagwire-sm-wake-")
    }

    /// Builds an abstract socket name, which is not in the file system and disappears with its
    /// socket. This allocates nothing, because a send may call it to wake its receiver.
    fn name(self, prefix: &[u8]) -> SocketAddrUnix {
        let nibbles = bytemuck::bytes_of(&self).iter().flat_map(|byte| [byte >> 4, byte & 15]);
        let digits = nibbles.map(|nibble| b"0123456789abcdef"[usize::from(nibble)]);
        let mut name = [0; 48];
        name.iter_mut().zip(prefix.iter().copied().chain(digits)).for_each(|(to, it)| *to = it);
        SocketAddrUnix::new_abstract_name(&name[..prefix.len() + 2 * size_of::<Self>()])
            .expect("the name is short enough")
    }
}

/// The endpoint that last had a peer number, and may not connect again. Earlier ones need not be
/// remembered, because no endpoint sends a second request to the same listener.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Ended {
    Known(InstanceId),
    /// The user disconnected the number at this time, before any hello had come. This excludes
    /// every endpoint that was opened earlier.
    Unknown(u64),
}

impl Ended {
    pub(crate) fn unknown() -> Self {
        Self::Unknown(wall_time())
    }

    pub(crate) fn is(self, instance: InstanceId) -> bool {
        match self {
            Self::Known(ended) => ended == instance,
            Self::Unknown(disconnected) => u64::from_be_bytes(instance.opened) <= disconnected,
        }
    }
}

/// The time in nanoseconds. Unlike the monotonic clocks, this clock is the same in every container.
fn wall_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
