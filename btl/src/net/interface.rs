//! Asking the kernel about interfaces.
//!
//! Nothing here reads `/sys`, which may show another network namespace than the caller's.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fmt, io, mem};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use super::site::{Scope, Site};
use crate::{Error, HostId, Result};

/// One address of a network interface. It prints as `eth4,10.1.0.15/16`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The kernel's number for it, which is also the scope of a link-local IPv6 address.
    pub index: u32,
    /// The address.
    pub address: IpAddr,
    /// The length of its subnet's prefix, in bits.
    pub prefix: u8,
    /// The longest IP packet, in bytes.
    pub mtu: u32,
    /// The link's nominal speed in Mbit/s, or 0 if unknown.
    pub speed: u32,
}

impl Interface {
    /// This address as one end of a path.
    pub fn site(&self, host: HostId) -> Site {
        Site { host, address: self.address, prefix: self.prefix }
    }

    /// Whether the address means something on its own link only.
    pub fn is_link_local(&self) -> bool {
        Scope::of(self.address) == Scope::LinkLocal
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}/{}", self.name, self.address, self.prefix)
    }
}

/// Every address of every interface that is up and has a carrier.
///
/// Routable addresses come first, then link-local ones, then loopback. Within each group IPv4
/// comes before IPv6, and interfaces keep the kernel's order.
pub fn interfaces() -> Result<Vec<Interface>> {
    let failed = |error: io::Error| Error::os("listing network interfaces", error);
    // Any socket will do for asking about devices, and every kernel has this family.
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let socket = socket.map_err(|errno| failed(errno.into()))?;
    let list = getifaddrs().map_err(|errno| failed(errno.into()))?;
    let mut found: Vec<_> = list.filter_map(|entry| describe(&socket, entry)).collect();
    found.sort_by_key(|one| (Scope::of(one.address), one.address.is_ipv6(), one.index));
    Ok(found)
}

/// `None` unless `entry` is an IP address on an interface that works and is still there.
fn describe(socket: &OwnedFd, entry: InterfaceAddress) -> Option<Interface> {
    let is_working = entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING);
    let address = ip_address(entry.address.filter(|_| is_working)?)?;
    let prefix = ipnet::ip_mask_to_prefix(ip_address(entry.netmask?)?).ok()?;
    let name = entry.interface_name;
    let index = netdevice::name_to_index(socket, &name).ok()?;
    let (mtu, speed) = (mtu(socket, &name)?, speed(socket, &name).unwrap_or(0));
    Some(Interface { name, index, address, prefix, mtu, speed })
}

fn ip_address(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}

fn request(name: &str) -> libc::ifreq {
    // SAFETY: the struct holds integers and raw pointers only.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    request
}

fn mtu(socket: &OwnedFd, name: &str) -> Option<u32> {
    let mut request = request(name);
    // SAFETY: this call takes an `ifreq`, and on success has set that member of its union.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

fn speed(socket: &OwnedFd, name: &str) -> Option<u32> {
    // `struct ethtool_cmd` is eleven words: the command first, and the low and high halves of the
    // speed at the starts of the fourth and the eighth.
    const ETHTOOL_GSET: u32 = 1;
    let mut command = [0_u32; 11];
    command[0] = ETHTOOL_GSET;
    let mut request = request(name);
    request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: this call takes an `ifreq` that points to a buffer of the command's size.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    let half = |word: u32| {
        let [first, second, ..] = word.to_ne_bytes();
        u32::from(u16::from_ne_bytes([first, second]))
    };
    let speed = half(command[7]) << 16 | half(command[3]);
    (status == 0 && speed != u32::MAX).then_some(speed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_listed_after_the_others() {
        let all = interfaces().unwrap();
        let first = all.iter().position(|one| one.address.is_loopback()).unwrap();
        assert_eq!(all[first].to_string(), "lo,127.0.0.1/8");
        assert!(all[first].mtu >= 576 && all[first].index > 0);
        assert!(all[first..].iter().all(|one| one.address.is_loopback()));
    }
}
