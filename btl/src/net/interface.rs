//! Asking the kernel about interfaces.
//!
//! Nothing here reads `/sys`, which may show another network namespace than the caller's.

use std::ffi::CStr;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fmt, io, iter, mem, ptr};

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
        Scope::of(self.address) == Scope::Link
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
    let list = List::new().map_err(failed)?;
    let mut found: Vec<_> = list.entries().filter_map(|entry| describe(&socket, entry)).collect();
    found.sort_by_key(|one| (Scope::of(one.address), one.address.is_ipv6(), one.index));
    Ok(found)
}

/// The C library's list of addresses.
struct List(*mut libc::ifaddrs);

/// What one node of a [`List`] says.
struct Entry<'a> {
    name: &'a CStr,
    flags: libc::c_int,
    address: Option<IpAddr>,
    mask: Option<IpAddr>,
}

impl List {
    fn new() -> io::Result<Self> {
        let mut head = ptr::null_mut();
        // SAFETY: `head` is a valid place for the result.
        match unsafe { libc::getifaddrs(&mut head) } {
            0 => Ok(Self(head)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut next = self.0;
        iter::from_fn(move || {
            // SAFETY: each node is null or valid until the list is freed. So are its addresses,
            // and its name is a C string.
            unsafe {
                let node = next.as_ref()?;
                next = node.ifa_next;
                Some(Entry {
                    name: CStr::from_ptr(node.ifa_name),
                    flags: node.ifa_flags as libc::c_int,
                    address: read_address(node.ifa_addr),
                    mask: read_address(node.ifa_netmask),
                })
            }
        })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list came from `getifaddrs`, and nothing borrows it any more.
        unsafe { libc::freeifaddrs(self.0) }
    }
}

/// # Safety
///
/// `address` is null, or points to a whole socket address of the family that it names.
unsafe fn read_address(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: as the caller promises.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(address.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

/// `None` unless `entry` is an IP address on an interface that works and is still there.
fn describe(socket: &OwnedFd, entry: Entry<'_>) -> Option<Interface> {
    const WORKING: libc::c_int = libc::IFF_UP | libc::IFF_RUNNING;
    let address = entry.address.filter(|_| entry.flags & WORKING == WORKING)?;
    let prefix = ipnet::ip_mask_to_prefix(entry.mask?).ok()?;
    let name = entry.name.to_str().ok()?;
    let index = netdevice::name_to_index(socket, name).ok()?;
    let (mtu, speed) = (mtu(socket, name)?, speed(socket, name).unwrap_or(0));
    Some(Interface { name: name.to_owned(), index, address, prefix, mtu, speed })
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
