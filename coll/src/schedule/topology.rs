//! Which ranks share a host.
//!
//! Algorithms number the ranks by **position**: host by host, and in rank order within each. The
//! first rank of a host is its **leader**. With one host, or one rank on each, there is nothing to
//! gain from that, and every rank counts as a host.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use super::Limits;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hosts {
    /// The rank at each position, and the position of each rank.
    ranks: Box<[u32]>,
    positions: Box<[u32]>,
    /// The first position of each host, and then the number of ranks.
    starts: Box<[u32]>,
    /// Whether each rank is its own position.
    is_ordered: bool,
}

impl Hosts {
    /// Takes each rank's host. There is no answer if hosts make no difference.
    pub(crate) fn new<T: Eq + Hash>(hosts: impl IntoIterator<Item = T>) -> Option<Arc<Self>> {
        let (mut numbers, mut members) = (HashMap::new(), Vec::<Vec<u32>>::new());
        for (rank, host) in (0..).zip(hosts) {
            let number = *numbers.entry(host).or_insert(members.len());
            members.resize_with(numbers.len(), Vec::new);
            members[number].push(rank);
        }
        let ranks: Box<[u32]> = members.concat().into();
        if members.len() == 1 || members.len() == ranks.len() {
            return None;
        }
        let mut positions = ranks.clone();
        (0..).zip(&ranks).for_each(|(position, &rank)| positions[rank as usize] = position);
        let leaders = members.iter().map(|host| positions[host[0] as usize]);
        let starts = leaders.chain([ranks.len() as u32]).collect();
        Some(Arc::new(Self { is_ordered: ranks.is_sorted(), ranks, positions, starts }))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Topology {
    pub(crate) me: usize,
    /// In an intergroup, this and the hosts describe this rank's side.
    pub(crate) size: usize,
    /// The number of ranks on the other side, if there is one.
    pub(crate) remote: usize,
    pub(crate) hosts: Option<Arc<Hosts>>,
    /// Whether the ranks are known to be on one host.
    pub(crate) is_one_host: bool,
    pub(crate) limits: &'static Limits,
}

impl Topology {
    /// Whether two of one group know the same of its hosts.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.hosts.is_some(), self.is_one_host) == (other.hosts.is_some(), other.is_one_host)
    }

    /// The ranks by host, unless that would take operands out of an order that matters.
    #[inline]
    pub(super) fn ranks(&self, commutes: bool) -> Ranks<'_> {
        let hosts = self.hosts.as_deref().filter(|hosts| commutes || hosts.is_ordered);
        Ranks { me: self.me, size: self.size, hosts }
    }
}

/// The numbering that one algorithm uses.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ranks<'a> {
    pub(super) me: usize,
    pub(super) size: usize,
    hosts: Option<&'a Hosts>,
}

/// `value` modulo `size`, for a value below twice that.
#[inline]
pub(super) fn wrap(value: usize, size: usize) -> usize {
    if value >= size { value - size } else { value }
}

impl Ranks<'_> {
    #[inline]
    pub(super) fn is_flat(self) -> bool {
        self.hosts.is_none()
    }

    #[inline]
    pub(super) fn rank(self, position: usize) -> usize {
        self.hosts.map_or(position, |hosts| hosts.ranks[position] as usize)
    }

    #[inline]
    pub(super) fn position(self, rank: usize) -> usize {
        self.hosts.map_or(rank, |hosts| hosts.positions[rank] as usize)
    }

    /// The rank that is `distance` positions after this one, round the ring.
    #[inline]
    pub(super) fn ahead(self, distance: usize) -> usize {
        self.rank(wrap(self.position(self.me) + distance, self.size))
    }

    #[inline]
    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    #[inline]
    pub(super) fn host_count(self) -> usize {
        self.hosts.map_or(self.size, |hosts| hosts.starts.len() - 1)
    }

    #[inline]
    pub(super) fn host_of(self, rank: usize) -> usize {
        let position = self.position(rank) as u32;
        self.hosts.map_or(rank, |hosts| hosts.starts.partition_point(|&it| it <= position) - 1)
    }

    /// The positions on a host.
    #[inline]
    pub(super) fn host(self, host: usize) -> Range<usize> {
        let start = |host: usize| self.hosts.map_or(host, |hosts| hosts.starts[host] as usize);
        start(host)..start(host + 1)
    }

    #[inline]
    pub(super) fn leader(self, host: usize) -> usize {
        self.rank(self.host(host).start)
    }

    /// The number of ranks on `count` hosts, from `first` on and round the ring.
    #[inline]
    pub(super) fn ranks_on(self, first: usize, count: usize) -> usize {
        if count == self.host_count() {
            return self.size;
        }
        let end = self.host(wrap(first + count, self.host_count())).start;
        wrap(end + self.size - self.host(first).start, self.size)
    }
}

/// 1, 2, 4 and so on, below `size`.
#[inline]
pub(super) fn doublings(size: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |it| Some(it * 2)).take_while(move |&it| it < size)
}
