//! What peers cost. `--nocapture` shows the figures.

use std::net::SocketAddr;
use std::time::Duration;

use btl::{Identity, Kind, Peer, Secret};
use testkit::CountingAllocator;
use usnic_btl::proto::{Config, Endpoint};
use usnic_btl::{Usnic, udp};

use crate::world::ethernet;

#[test]
fn an_unused_endpoint_is_small_whatever_the_size_of_the_job() {
    let held = |peers| {
        let (_btl, usage) = CountingAllocator::measure(|| {
            let carrier = udp::open(&udp::Config::loopback()).unwrap().carriers.remove(0);
            Usnic::new(carrier, Identity::new(Peer(0), peers), Config::default()).unwrap()
        });
        usage.held
    };
    let [small, large] = [2, 1 << 20].map(held);
    println!("an unused endpoint: {large} B");
    assert!(large <= small && large < 32 << 10, "{small} B, then {large} B");
}

#[test]
fn an_idle_peer_costs_less_than_two_kibibytes() {
    const PEERS: u32 = 1024;
    let mut buffer = vec![0; 65_500];
    let secret = |me: u32| Secret(u128::from(me).to_le_bytes());
    let open = |me| {
        let identity = Identity::new(Peer(me), PEERS);
        Endpoint::new(identity, secret(me), ethernet(1472), Config::default()).unwrap()
    };
    let (mut hub, now) = (open(0), Duration::ZERO);
    let ((), usage) = CountingAllocator::measure(|| {
        for leaf in 1..PEERS {
            let address = SocketAddr::from(([127, 0, 0, 1], leaf as u16));
            let mut other = open(leaf);
            hub.connect(now, Peer(leaf), address, secret(leaf)).unwrap();
            let mut talk = |from: &mut Endpoint<_>, to: &mut Endpoint<_>, peer, round| {
                if round == 3 {
                    from.send(now, Peer(peer), Kind(0), 8, |_| {}).unwrap();
                }
                while let Some(batch) = from.transmit(now, &mut buffer) {
                    to.receive(now, &address, &buffer[..batch.len]);
                }
                while to.poll().is_some() {}
            };
            for round in 0..5 {
                talk(&mut hub, &mut other, leaf, round);
                talk(&mut other, &mut hub, 0, round);
            }
        }
    });
    let (counters, each) = (hub.counters(), usage.held / PEERS as isize);
    println!("an idle peer, after a message each way: {each} B");
    assert_eq!((counters.receives, counters.send_buffers), (u64::from(PEERS) - 1, 0));
    assert!(each < 2048, "{each} B");
}
