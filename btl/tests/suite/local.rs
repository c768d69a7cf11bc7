//! What the in-process transport promises beyond the contract.

use btl::harness::processes;
use btl::local::{Config, Local, Network};
use btl::{Armed, Btl, ErrorKind, Event, Kind, Limits, Peer, SendError};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{connect, counter, network, one_of};

fn readable(endpoint: &Local) -> bool {
    let mut set = [PollFd::from_borrowed_fd(endpoint.descriptor(), PollFlags::IN)];
    poll(&mut set, Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn thousands_of_endpoints_run_under_a_low_descriptor_limit() {
    const COUNT: u32 = 4096;
    processes(1, |_| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
        let network = network(|_| ());
        let mut ring: Vec<_> =
            (0..COUNT).map(|me| network.open(one_of(COUNT, me)).unwrap()).collect();
        let next = |me| Peer((me + 1) % COUNT);
        for me in 0..COUNT {
            let address = ring[next(me).0 as usize].address().to_vec();
            ring[me as usize].connect(next(me), &address).unwrap();
        }
        for endpoint in &mut ring {
            while endpoint.poll().is_some() {}
            assert_eq!(endpoint.arm(), Armed::Idle);
        }
        for (me, endpoint) in (0..).zip(&mut ring) {
            endpoint.send(next(me), Kind(0), &me.to_ne_bytes(), &[]).unwrap();
        }
        std::fs::File::open("/dev/null").expect("no descriptor has been taken so far");

        // A descriptor made after the wake-up shows it, and running out costs only sleep.
        assert!(ring.iter().all(readable));
        assert_eq!([&ring[0], &ring[2000]].map(|end| counter(end, "sleepless")), [0, 1]);
        for (me, endpoint) in (0..).zip(&mut ring) {
            let Some(Event::Message { peer, data, .. }) = endpoint.poll() else { panic!() };
            assert_eq!((next(peer.0), data), (Peer(me), &peer.0.to_ne_bytes()[..]));
        }
    });
}

#[test]
fn the_window_the_limits_and_the_lack_of_rma_are_as_configured() {
    let mut limits = Limits::new(2000);
    (limits.eager, limits.speed) = (5, 100);
    let network = network(|config| (config.window, config.limits, config.rma) = (3, limits, false));
    let [mut zero, mut one] = [0, 1].map(|me| network.open(one_of(2, me)).unwrap());
    zero.connect(Peer(1), one.address()).unwrap();
    for end in [&mut zero, &mut one] {
        assert!(
            matches!(end.poll(), Some(Event::Connected { limits: seen, .. }) if seen == limits)
        );
        assert!(end.rma().is_none());
    }
    let mut send = || zero.send(Peer(1), Kind(0), &[], &[]);
    assert_eq!([(); 4].map(|()| send()), [Ok(()), Ok(()), Ok(()), Err(SendError::Busy)]);
    one.poll().unwrap();
    assert_eq!([(); 2].map(|()| send()), [Ok(()), Err(SendError::Busy)]);
}

#[test]
fn a_network_that_could_carry_nothing_is_an_error() {
    let (mut closed, mut narrow) = (Config::default(), Config::default());
    (closed.window, narrow.limits) = (0, Limits::new(Limits::MIN_MESSAGE - 1));
    for config in [closed, narrow] {
        assert_eq!(Network::new(config).unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
fn an_endpoint_of_another_network_is_unreachable() {
    let (ours, theirs) = (network(|_| ()), network(|_| ()));
    let [mut zero, _one] = [0, 1].map(|me| ours.open(one_of(2, me)).unwrap());
    let [_, stranger] = [0, 1].map(|me| theirs.open(one_of(2, me)).unwrap());
    zero.connect(Peer(1), stranger.address()).unwrap();
    assert!(matches!(zero.poll(), Some(Event::Unreachable { .. })));
}

#[test]
fn a_fill_may_drop_the_receiver() {
    let network = network(|_| ());
    let [mut zero, mut one] = [0, 1].map(|me| network.open(one_of(2, me)).unwrap());
    connect(&mut zero, &mut one);
    let mut one = Some(one);
    assert_eq!(zero.send_with(Peer(1), Kind(0), 8, &mut |_| drop(one.take())), Ok(()));
    assert!(matches!(zero.poll(), Some(Event::Failed { .. })));
}
