//! UDP on loopback, made as bad as a network.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use btl::{Inspect, Reading};
use fastrand::Rng;
use usnic_btl::carrier::{Arrival, Batch, Carrier};
use usnic_btl::proto::Medium;
use usnic_btl::udp::{self, Udp};

use crate::allocator::spare;

/// What fits Ethernet's usual frame.
const DATAGRAM: usize = 1472;

/// Of every 200 arrivals, two are lost, and one each repeated, delayed and corrupted.
pub(crate) struct Lossy {
    udp: Udp,
    dice: Rng,
    /// An arrival that waits until another takes its place.
    delayed: Option<(SocketAddr, Vec<u8>)>,
}

impl Lossy {
    pub(crate) fn open(seed: u64) -> btl::Result<Self> {
        let udp = udp::open(&udp::Config::loopback())?.carriers.pop().expect("loopback is up");
        Ok(Self { udp, dice: Rng::with_seed(seed), delayed: None })
    }
}

impl Carrier for Lossy {
    type Address = SocketAddr;

    fn medium(&self) -> Medium {
        let mut medium = self.udp.medium();
        medium.max_datagram = DATAGRAM;
        medium
    }

    fn location(&self) -> Vec<u8> {
        self.udp.location()
    }

    fn locate(&self, location: &[u8]) -> btl::Result<(SocketAddr, u8)> {
        self.udp.locate(location)
    }

    fn send<'a>(&mut self, batches: impl Iterator<Item = Batch<'a, SocketAddr>>) -> usize {
        self.udp.send(batches)
    }

    fn receive(&mut self, mut sink: impl FnMut(Arrival<'_, SocketAddr>)) {
        self.udp.receive(|arrival| {
            let Arrival::Datagrams(from, bytes) = arrival else { return sink(arrival) };
            match self.dice.u8(..200) {
                0 | 1 => {}
                2 => (0..2).for_each(|_| sink(Arrival::Datagrams(from, bytes))),
                3 => {
                    let earlier = self.delayed.replace((*from, spare(|| bytes.to_vec())));
                    earlier.iter().for_each(|(from, bytes)| sink(Arrival::Datagrams(from, bytes)));
                }
                4 => {
                    let mut bytes = spare(|| bytes.to_vec());
                    self.dice.choice(&mut bytes).into_iter().for_each(|byte| *byte ^= 0x10);
                    sink(Arrival::Datagrams(from, &bytes));
                }
                _ => sink(arrival),
            }
        });
    }

    fn has_pending(&self) -> bool {
        self.udp.has_pending()
    }
}

impl AsFd for Lossy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

impl Inspect for Lossy {
    fn family(&self) -> &'static str {
        self.udp.family()
    }

    fn counters(&self) -> Vec<Reading> {
        self.udp.counters()
    }
}
