//! When the heap has run out. A list that grew regardless would abort these tests.

use btl::{ErrorKind, Identity, Kind, Peer, Secret};
use testkit::OutOfMemory;
use usnic_btl::proto::{Config, Endpoint};
use usnic_btl::reassembly::{Buffers, Chunk, Reassembler, Refusal};

use crate::for_seeds;
use crate::world::{Condition, Faults, MILLISECOND, SECOND, World, ethernet};

/// Spares the short allocations that error messages need.
const LISTS: OutOfMemory = OutOfMemory::of_at_least(256);

#[test]
fn a_connection_that_has_carried_a_message_needs_no_more_memory() {
    for_seeds(10, |seed| {
        let mut world = World::star(2);
        world.rng.seed(seed);
        let exchange = |world: &mut World, lens: &[usize]| {
            world.send(0, 1, lens.iter().copied());
            world.send(1, 0, lens.iter().copied());
            world.deliver();
        };
        // Its buffer is of the size of those below, and it takes the fewest datagrams for that.
        exchange(&mut world, &[4097]);
        world.nodes.iter_mut().for_each(|node| node.out_of_memory_odds = 1.0);
        world.faults = Faults { loss: 0.3, reordering: 0.3, ..Faults::default() };
        exchange(&mut world, &[8192; 100]);
        for counters in [0, 1].map(|me| world.counters(me)) {
            assert!(counters.out_of_memory > 0 && counters.send_window <= 4, "{counters:?}");
        }

        // Nor does the narrow window outlast the shortage.
        world.nodes.iter_mut().for_each(|node| node.out_of_memory_odds = 0.0);
        world.faults = Faults::default();
        exchange(&mut world, &[8192; 100]);
        assert!(world.counters(0).send_window > 4);
    });
}

#[test]
fn callers_get_in_once_there_is_memory_and_then_need_none_to_be_served() {
    const SIZE: usize = 100;
    let _watchdog = testkit::watchdog();
    let mut world = World::new(SIZE);
    world.nodes[0].out_of_memory_odds = 1.0;
    (1..SIZE).for_each(|leaf| world.connect(leaf, 0));
    world.pass(50 * MILLISECOND);
    assert_eq!(world.counters(0).connections, 0);
    assert!(world.counters(0).out_of_memory >= SIZE as u64);

    world.nodes[0].out_of_memory_odds = 0.5;
    world.until(|world| (1..SIZE).all(|leaf| world.record(0, leaf).connected));
    // One at a time, so that no queue of peers has grown by use.
    world.nodes[0].out_of_memory_odds = 0.0;
    for leaf in 1..SIZE {
        world.send(0, leaf, [8]);
        world.send(leaf, 0, [8]);
        world.deliver();
        world.pass(MILLISECOND);
    }
    world.nodes[0].out_of_memory_odds = 1.0;
    for leaf in 1..SIZE {
        world.send(0, leaf, [8; 10]);
        world.send(leaf, 0, [8; 10]);
    }
    world.deliver();
    world.pass(SECOND);

    let hub = &mut world.nodes[0].endpoint;
    OutOfMemory::TOTAL.during(|| {
        (1..SIZE as u32 - 1).for_each(|leaf| hub.disconnect(Peer(leaf)));
        assert!(hub.close().is_pending());
    });
    world.nodes[0].out_of_memory_odds = 0.0;
    world.until(|world| (1..SIZE - 1).all(|leaf| world.record(leaf, 0).error.is_some()));
    assert!(world.record(SIZE - 1, 0).closed);
}

#[test]
fn cutting_off_a_peer_with_messages_in_both_directions_allocates_nothing() {
    let mut world = World::star(2);
    world.nodes[0].condition = Condition::Computing;
    world.send(1, 0, [8; 200]);
    world.pass(10 * MILLISECOND);
    let (now, endpoint) = (world.now, &mut world.nodes[0].endpoint);
    (0..200).for_each(|_| endpoint.send(now, Peer(1), Kind(0), 8, |_| {}).unwrap());
    let buffers = |it: &Endpoint<_>| (it.counters().send_buffers, it.counters().reassembly_buffers);
    assert_eq!(buffers(endpoint), (200, 200));
    assert_eq!(OutOfMemory::TOTAL.during(|| endpoint.disconnect(Peer(1))).1, 0);
    assert_eq!(buffers(endpoint), (0, 0));
}

#[test]
fn connecting_without_memory_is_an_error_that_leaves_no_trace() {
    let (identity, secret) = (Identity::new(Peer(0), 1 << 20), Secret([1; 16]));
    let mut endpoint = Endpoint::new(identity, secret, ethernet(1472), Config::default()).unwrap();
    // The first fails for its record, and the second for its place in the table.
    for (peer, failures) in [(1, LISTS), (1 << 19, OutOfMemory::of_at_least(1 << 20))] {
        let mut connect = || endpoint.connect(SECOND, Peer(peer), 0, secret);
        assert_eq!(failures.during(&mut connect).0.unwrap_err().kind(), ErrorKind::Exhausted);
        connect().unwrap();
    }
    assert_eq!((endpoint.counters().out_of_memory, endpoint.counters().connections), (2, 2));

    OutOfMemory::TOTAL
        .during(|| (2..1000).for_each(|stranger| endpoint.disconnect(Peer(stranger))));
    assert!(endpoint.counters().out_of_memory > 900);
}

#[test]
fn a_chunk_that_finds_no_memory_changes_nothing() {
    let (mut buffers, mut reassembler) = (Buffers::new(64).unwrap(), Reassembler::new(0, 1 << 20));
    let chunk = |message, offset, data| Chunk { message, kind: Kind(0), total: 3, offset, data };
    reassembler.insert(&mut buffers, chunk(0, 0, b"a")).unwrap();
    let held = reassembler.held();
    OutOfMemory::TOTAL.during(|| {
        for early in [chunk(0, 2, b"c"), chunk(1, 1, b"x"), chunk(100, 0, b"x")] {
            assert_eq!(reassembler.insert(&mut buffers, early), Err(Refusal::NoMemory));
        }
        assert_eq!((reassembler.held(), buffers.in_use()), (held, 1));
        reassembler.insert(&mut buffers, chunk(0, 1, b"b")).unwrap();
        assert!(!reassembler.is_ready());
        reassembler.insert(&mut buffers, chunk(0, 2, b"c")).unwrap();
    });
    assert_eq!(reassembler.pop().unwrap().data(), b"abc");
}
