//! What is sent, and when.

use btl::{Event, Kind, Peer};
use testkit::CountingAllocator;
use usnic_btl::proto::{Config, MAX_MESSAGE};

use crate::world::{Condition, Faults, MICROSECOND, MILLISECOND, SECOND, World, ethernet};

fn submit(world: &mut World, peer: u32, len: usize) {
    world.nodes[0].endpoint.send(world.now, Peer(peer), Kind(0), len, |_| {}).unwrap();
}

#[test]
fn a_lone_message_leaves_at_once_and_those_on_its_heels_share_a_datagram() {
    let mut world = World::star(3);
    submit(&mut world, 1, 8);
    assert_eq!(world.take_output(0).len(), 1);
    submit(&mut world, 2, 8);
    assert_eq!(world.take_output(0).len(), 1, "the first for another peer is lone too");

    for _ in 0..50 {
        submit(&mut world, 1, 8);
        assert_eq!(world.take_output(0), []);
    }
    world.now += 50 * MICROSECOND;
    assert_eq!(world.nodes[0].endpoint.deadline(), Some(world.now));
    world.nodes[0].endpoint.expire(world.now);
    assert_eq!(world.take_output(0).len(), 1);

    world.nodes[0].endpoint.flush();
    submit(&mut world, 1, 8);
    assert_eq!(world.take_output(0).len(), 1, "a flush ends the burst");
    world.now += 50 * MICROSECOND;
    submit(&mut world, 1, 8);
    assert_eq!(world.take_output(0).len(), 1, "so does a pause");
}

#[test]
fn acknowledgements_and_small_messages_overtake_other_peers_bulk_data() {
    let mut world = World::star(5);
    world.nodes[4].endpoint.send(world.now, Peer(0), Kind(0), 3000, |_| {}).unwrap();
    let (_, after_a_gap) = world.take_output(4).remove(1);

    submit(&mut world, 1, MAX_MESSAGE);
    submit(&mut world, 2, MAX_MESSAGE);
    submit(&mut world, 3, 8);
    world.nodes[0].endpoint.receive(world.now, &4, &after_a_gap);
    let mut order: Vec<_> = world.take_output(0).into_iter().map(|(to, _)| to).collect();
    order.dedup();
    assert_eq!(order, [3, 4, 1, 2, 1, 2]);
}

#[test]
fn chunks_are_packed_as_the_window_opens() {
    let mut world = World::star(2);
    world.send(0, 1, [MAX_MESSAGE]);
    world.pass(MICROSECOND);
    let early = world.counters(0).chunks_sent;
    world.deliver();
    assert_eq!((early, world.counters(0).chunks_sent), (64, MAX_MESSAGE.div_ceil(1412) as u64));
}

#[test]
fn a_ping_pong_needs_no_acknowledgements_of_its_own() {
    let mut world = World::star(2);
    for turn in 0..200 {
        world.send(turn % 2, 1 - turn % 2, [8192]);
        world.deliver();
    }
    assert_eq!([0, 1].map(|node| world.counters(node).acks_sent), [0, 0]);
}

#[test]
fn only_what_was_lost_is_sent_again_and_with_no_timer() {
    let mut world = World::star(2);
    world.nodes[0].condition = Condition::Computing;
    submit(&mut world, 1, 80_000);
    for (index, (_, datagram)) in world.take_output(0).into_iter().enumerate() {
        if ![3, 4, 40].contains(&index) {
            world.nodes[1].endpoint.receive(world.now, &0, &datagram);
        }
    }
    world.nodes[1].condition = Condition::Computing;
    world.pass(SECOND);
    let (sender, receiver) = (world.counters(0), world.counters(1));
    assert_eq!((sender.fast_retransmits, sender.timeout_retransmits), (3, 0));
    assert_eq!((sender.send_buffers, receiver.duplicates), (0, 0));
}

#[test]
fn the_timer_follows_the_measured_round_trip() {
    let repair_time = |latency| {
        let mut world = World::new(2);
        world.latency = latency;
        world.connect(0, 1);
        for _ in 0..40 {
            world.send(0, 1, [8]);
            world.deliver();
            world.pass(3 * latency + MILLISECOND);
        }
        let needless = world.counters(0).timeout_retransmits;
        world.faults.loss = 1.0;
        world.send(0, 1, [8]);
        assert!(needless < 8, "{needless} retransmissions with no loss");
        world.until(|world| world.counters(0).timeout_retransmits > needless)
    };
    assert!(repair_time(10 * MICROSECOND) < 5 * MILLISECOND);
    assert!((60..80).contains(&repair_time(30 * MILLISECOND).as_millis()));
}

#[test]
fn thirty_two_to_one_and_back_retransmit_little_more_than_is_lost() {
    for inward in [true, false] {
        let mut medium = ethernet(1472);
        medium.receive_buffer = 64 << 10;
        let mut world = World::with(0, &[medium; 33], Config::default());
        world.faults = Faults { loss: 0.05, queue: Some(48), ..Faults::default() };
        for leaf in 1..33 {
            let (from, to) = if inward { (leaf, 0) } else { (0, leaf) };
            world.connect(from, to);
            world.send(from, to, [60_000; 8]);
        }
        world.deliver();
        let all = || (0..33).map(|node| world.counters(node));
        let chunks: u64 = all().map(|it| it.chunks_sent).sum();
        let again: u64 = all().map(|it| it.fast_retransmits + it.timeout_retransmits).sum();
        assert!(again < chunks / 2, "{again} retransmissions for {chunks} chunks");
    }
}

#[test]
fn messages_allocate_nothing_once_the_pools_have_grown() {
    let mut world = World::star(2);
    let mut buffer = vec![0; 65_500];
    let mut round = || {
        for len in [0, 8, 1000, 60_000] {
            submit(&mut world, 1, len);
        }
        let mut received = 0;
        while received < 4 {
            world.now += 100 * MICROSECOND;
            for me in 0..2 {
                world.nodes[me].endpoint.expire(world.now);
                while let Some(batch) = world.nodes[me].endpoint.transmit(world.now, &mut buffer) {
                    for datagram in buffer[..batch.len].chunks(batch.stride).rev() {
                        world.nodes[batch.to].endpoint.receive(world.now, &me, datagram);
                    }
                }
            }
            while let Some(Event::Message { .. }) = world.nodes[1].endpoint.poll() {
                received += 1;
            }
        }
    };
    (0..100).for_each(|_| round());
    let ((), usage) = CountingAllocator::measure(|| (0..3000).for_each(|_| round()));
    assert_eq!(usage.allocations, 0);
}
