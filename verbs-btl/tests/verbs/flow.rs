//! Credits, queues and memory under pressure. The model aborts on any overrun or missing receive.

use btl::{Btl, Kind, Peer};
use testkit::pattern;

use crate::rig::*;

/// How often Soft-RoCE has told a sender that no receive was posted.
fn receiver_not_ready() -> String {
    let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err";
    std::fs::read_to_string(counter).unwrap_or_default()
}

/// Sends `count` messages along each of `routes` at once, and checks that all arrive in order.
fn stream(nodes: &mut [Node], routes: &[(u32, u32)], count: u64, len: usize) {
    let (mut sent, mut received) = (vec![0; routes.len()], vec![0; routes.len()]);
    until(nodes, |nodes| {
        for (&(from, to), sent) in routes.iter().zip(&mut sent) {
            while *sent < count && nodes[from as usize].offer(to, &pattern(*sent, len)) {
                *sent += 1;
            }
        }
        for (to, node) in (0..).zip(nodes) {
            for (from, message) in node.inbox.drain(..) {
                let route = routes.iter().position(|&route| route == (from, to)).unwrap();
                assert_eq!(message, pattern(received[route], len));
                received[route] += 1;
            }
        }
        received.iter().all(|&received| received == count)
    });
}

#[test]
fn a_paused_receiver_with_four_buffers_holds_the_sender_back() {
    let mut rig = Rig::new();
    rig.config.receive_buffers = 4;
    let (mut nodes, before) = (rig.star(2), receiver_not_ready());
    let attempt = |_: &u32| {
        nodes[1].step();
        nodes[1].offer(0, b"early")
    };
    let accepted = (0..1000).filter(attempt).count();
    assert!((1..=2).contains(&accepted), "{accepted} messages for four buffers");
    until(&mut nodes, |nodes| nodes[0].inbox.len() == accepted);
    nodes[0].inbox.clear();
    stream(&mut nodes, &[(1, 0)], 1000, 100);
    assert!(nodes[1].count("busy_credits") >= 998);
    assert_eq!(receiver_not_ready(), before);
}

#[test]
fn eight_peers_on_completion_queues_of_sixteen_entries_are_held_back() {
    let mut rig = Rig::new();
    rig.config.completion_entries = 16;
    let mut nodes = rig.star(9);
    let routes: Vec<_> = (1..9).flat_map(|spoke| [(0, spoke), (spoke, 0)]).collect();
    stream(&mut nodes, &routes, 50, 1000);
    assert!(nodes[0].count("busy_credits") + nodes[0].count("busy_queues") > 0);

    // Failure completes every request at once, on queues that nobody is reading.
    for spoke in 1..9 {
        while nodes[0].offer(spoke, b"x") {}
    }
    nodes.truncate(1);
    until(&mut nodes, |nodes| nodes[0].ends.len() == 8);
}

/// On Soft-iWARP these take nine pages each, so the 17th would land on the offset that it refuses.
#[test]
fn no_queue_is_refused_for_where_it_lands() {
    testkit::processes(1, |_| {
        let mut rig = Rig::new();
        (rig.config.receive_memory, rig.config.completion_entries) = (256 << 10, 1024);
        let mut nodes = rig.nodes(20);
        join(&mut nodes, 16, 19);
        stream(&mut nodes, &[(16, 19)], 5, 1000);
    });
}

#[test]
fn receive_memory_stays_within_its_budget_as_peers_grow() {
    const BUDGET: u64 = 256 << 10;
    let mut rig = Rig::new();
    (rig.config.receive_memory, rig.config.completion_entries) = (BUDGET as usize, 1024);
    let mut nodes = rig.star(25);
    stream(&mut nodes, &Vec::from_iter((1..25).map(|spoke| (spoke, 0))), 40, 1000);
    let (memory, lean) = (nodes[0].count("receive_memory"), nodes[0].count("lean_connections"));
    // Slabs are rounded up to pages.
    let each = 4800_u64.next_multiple_of(rustix::param::page_size() as u64);
    assert!(lean == 21 && memory <= BUDGET + lean * each, "{memory} bytes, {lean} lean");
}

#[test]
fn a_busy_peer_gets_a_wider_window() {
    let rig = Rig::new();
    let mut nodes = rig.star(2);
    let burst = |nodes: &mut [Node]| {
        linger(nodes);
        let count = std::iter::from_fn(|| nodes[1].offer(0, b"x").then_some(())).count();
        until(nodes, |nodes| nodes[0].inbox.len() == count);
        nodes[0].inbox.clear();
        count
    };
    assert!(burst(&mut nodes) < 16);
    while burst(&mut nodes) < 64 {}
}

#[test]
fn small_messages_go_inline_with_few_completions_and_batched_receives() {
    const COUNT: u64 = 320;
    let rig = Rig::new();
    let mut nodes = rig.star(2);
    let names = ["inline_sends", "send_posts", "send_completions", "receive_posts"];
    pass(&mut nodes, 0, 1, b"warm");
    let before = names.map(|name| nodes[0].count(name));
    for _ in 0..COUNT {
        pass(&mut nodes, 0, 1, &[1; 16]);
        pass(&mut nodes, 1, 0, &[2; 16]);
    }
    let [inline, posts, completions, batches] =
        std::array::from_fn(|index| nodes[0].count(names[index]) - before[index]);
    assert_eq!((inline, posts), (COUNT, COUNT), "credits ride on the replies");
    assert!(completions <= COUNT / 16 + 1 && batches <= COUNT / 4 + 1, "{completions}, {batches}");
}

#[test]
#[ignore = "the model allocates, so this needs a real driver"]
fn messages_allocate_nothing_once_warm() {
    let rig = Rig::real().expect("TEST_RDMA_DEVICE");
    let mut nodes = rig.star(2);
    let mut volley = || {
        for (round, len) in [8, 4000].into_iter().cycle().take(200).enumerate() {
            let (from, to) = (round / 2 % 2, 1 - round / 2 % 2);
            while nodes[from].send(Peer(to as u32), Kind(0), &[], &[0; 4000][..len]).is_err() {
                assert!(nodes[from].poll().is_none());
            }
            while nodes[to].poll().is_none() {
                assert!(nodes[from].poll().is_none());
            }
        }
    };
    volley();
    assert_eq!(testkit::CountingAllocator::measure(volley).1.allocations, 0);
}
