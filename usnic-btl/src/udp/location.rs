//! A socket's host, address and port, and their encoding.

use std::net::{IpAddr, SocketAddr};

use btl::HostId;
use btl::net::Site;

/// The most addresses of its host that a location lists.
const MOST_SIBLINGS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Location {
    site: Site,
    port: u16,
    /// A digest of the address of each of the host's other sockets, if it is routable.
    siblings: Vec<[u8; 4]>,
}

/// Tells each of one host's locations about the others.
pub(super) fn introduce(mut locations: Vec<&mut Location>) {
    let digests: Vec<_> = locations.iter().filter_map(|location| location.digest()).collect();
    for location in &mut locations {
        let own = location.digest();
        let others = digests.iter().copied().filter(|&digest| Some(digest) != own);
        location.siblings = others.take(MOST_SIBLINGS).collect();
    }
}

impl Location {
    pub(super) fn new(site: Site, port: u16) -> Self {
        Self { site, port, siblings: Vec::new() }
    }

    pub(super) fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.site.address, self.port)
    }

    /// As [`Site::affinity`], which cannot know that a host has the other end's address on another
    /// device, and would keep what is sent there to itself.
    pub(super) fn affinity(&self, remote: &Self) -> Option<u8> {
        let clash = self.shadows(remote) || remote.shadows(self);
        self.site.affinity(&remote.site).filter(|_| !clash || self.site.host == remote.site.host)
    }

    fn shadows(&self, other: &Self) -> bool {
        other.digest().is_some_and(|digest| self.siblings.contains(&digest))
    }

    fn digest(&self) -> Option<[u8; 4]> {
        let routable = !self.site.address.is_loopback()
            && match self.site.address {
                IpAddr::V4(address) => !address.is_link_local(),
                IpAddr::V6(address) => !address.is_unicast_link_local(),
            };
        routable.then(|| crc32fast::hash(&self.octets()).to_le_bytes())
    }

    fn octets(&self) -> Vec<u8> {
        match self.site.address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        }
    }

    /// The host, the port, the length of the prefix, the version of IP, the number of siblings, the
    /// siblings, and the address.
    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { site, port, siblings } = self;
        let family = if site.address.is_ipv4() { 4 } else { 6 };
        let small = [site.prefix, family, siblings.len() as u8];
        [&site.host.0[..], &port.to_le_bytes(), &small, siblings.as_flattened(), &self.octets()]
            .concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&host, rest) = bytes.split_first_chunk()?;
        let (&port, rest) = rest.split_first_chunk()?;
        let (&[prefix, family, count], rest) = rest.split_first_chunk()?;
        let (siblings, address) = rest.split_at_checked(4 * usize::from(count))?;
        let address = match family {
            4 => <[u8; 4]>::try_from(address).ok()?.into(),
            6 => <[u8; 16]>::try_from(address).ok()?.into(),
            _ => return None,
        };
        Some(Self {
            site: Site { host: HostId(host), address, prefix },
            port: u16::from_le_bytes(port),
            siblings: siblings.as_chunks().0.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host's locations, as a peer reads them.
    fn host(id: u8, addresses: [&str; 2]) -> [Location; 2] {
        let mut locations = addresses.map(|text| {
            let site = Site { host: HostId([id; 16]), address: text.parse().unwrap(), prefix: 16 };
            Location::new(site, 7)
        });
        introduce(locations.iter_mut().collect());
        locations.map(|location| Location::decode(&location.encode()).unwrap())
    }

    fn usable(here: &[Location; 2], there: &[Location; 2]) -> [[bool; 2]; 2] {
        here.each_ref().map(|from| there.each_ref().map(|to| from.affinity(to).is_some()))
    }

    #[test]
    fn an_address_that_two_hosts_have_is_at_neither_end_of_a_path_between_them() {
        let first = host(0, ["172.17.0.1", "10.1.0.1"]);
        let second = host(1, ["172.17.0.1", "10.2.0.1"]);
        assert_eq!(usable(&first, &second), [[false, false], [false, true]]);
        assert_eq!(usable(&first, &first), [[true; 2]; 2]);
        assert_eq!(usable(&first, &host(2, ["172.18.0.1", "10.3.0.1"])), [[true; 2]; 2]);
    }
}
