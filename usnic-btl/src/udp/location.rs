//! A socket's place in the world, as bytes.

use std::net::IpAddr;

use btl::HostId;
use btl::net::Site;

/// The host, the port, the length of the prefix, the version of IP, and the address.
pub(super) fn encode(site: Site, port: u16) -> Vec<u8> {
    let (family, address) = match site.address {
        IpAddr::V4(address) => (4, address.octets().to_vec()),
        IpAddr::V6(address) => (6, address.octets().to_vec()),
    };
    [&site.host.0[..], &port.to_le_bytes(), &[site.prefix, family], &address].concat()
}

pub(super) fn decode(bytes: &[u8]) -> Option<(Site, u16)> {
    let (&host, rest) = bytes.split_first_chunk()?;
    let (&port, rest) = rest.split_first_chunk()?;
    let (&[prefix, family], address) = rest.split_first_chunk()?;
    let address = match family {
        4 => <[u8; 4]>::try_from(address).ok()?.into(),
        6 => <[u8; 16]>::try_from(address).ok()?.into(),
        _ => return None,
    };
    Some((Site { host: HostId(host), address, prefix }, u16::from_le_bytes(port)))
}
