//! A carrier that loses some of what it receives, and keeps a copy of the rest.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::Sender;

use btl::{Inspect, Reading};
use usnic_btl::carrier::{Arrival, Batch, Carrier};
use usnic_btl::proto::Medium;
use usnic_btl::udp::Udp;

use crate::common::set_option;

const UDP_GRO: i32 = 104;

pub(crate) struct Lossy {
    udp: Udp,
    dice: fastrand::Rng,
    loss: f64,
    pub(crate) copies: Option<Sender<Vec<u8>>>,
}

impl Lossy {
    pub(crate) fn new(udp: Udp, seed: u32, loss: f64) -> Self {
        // Datagrams are to arrive, and be lost, one by one.
        set_option(&udp, (libc::SOL_UDP, UDP_GRO), 0);
        Self { udp, dice: fastrand::Rng::with_seed(seed.into()), loss, copies: None }
    }
}

impl Carrier for Lossy {
    type Address = SocketAddr;

    fn medium(&self) -> Medium {
        let mut medium = self.udp.medium();
        medium.max_datagram = 1472;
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
            if let Arrival::Datagrams(_, datagram) = arrival {
                if self.dice.f64() < self.loss {
                    return;
                }
                self.copies.iter().for_each(|copies| _ = copies.send(datagram.to_vec()));
            }
            sink(arrival);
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
