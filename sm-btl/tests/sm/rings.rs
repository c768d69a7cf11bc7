//! Records, parking, and what the fast path may not do.

use btl::{Armed, Btl, ErrorKind, Event, Identity, Peer};
use sm_btl::{Config, SmBtl, Stores};
use testkit::{CountingAllocator, deny_syscalls, pattern, processes, watchdog};

use crate::node::{KIND, Node, config};

#[test]
fn old_payload_that_looks_like_a_header_is_not_delivered() {
    let _watchdog = watchdog();
    let (mut hub, mut spoke) = Node::pair_with(Stores::Plain, Stores::Plain);
    let capacity = config().ring_size as u64;
    // Records of 1 KiB fill one lap. Each word is the header due at its place in the next lap.
    for start in (0..capacity).step_by(1024) {
        let forged = |place: u64| u64::from(!(place + capacity) as u32).to_ne_bytes();
        let payload: Vec<u8> = (start + 8..start + 1024).step_by(8).flat_map(forged).collect();
        spoke.send(0, &payload);
        assert_eq!(hub.receive(1), payload);
    }
    for number in 0..capacity / 32 {
        spoke.send(0, &number.to_ne_bytes());
        assert_eq!(hub.receive(1), number.to_ne_bytes());
        assert!(!hub.step(), "a message came that was never sent");
    }
}

#[test]
fn a_run_takes_messages_in_order_and_leaves_the_one_that_is_turned_down() {
    let _watchdog = watchdog();
    let (mut hub, mut spoke) = Node::pair();
    let mut in_runs = 0;
    for round in 0..1000_u32 {
        let message = |at: u32| (round * 8 + at).to_ne_bytes();
        (0..8).for_each(|at| spoke.send(0, &message(at)));
        assert_eq!(hub.receive(1), message(0));
        hub.btl.take_while(Peer(2), |_, _| panic!("another peer's message was lent"));
        let mut next = 1;
        hub.btl.take_while(Peer(1), |kind, data| {
            assert_eq!((kind, data), (KIND, &message(next)[..]));
            let wanted = next < 5;
            next += u32::from(wanted);
            wanted
        });
        in_runs += next - 1;
        (next..8).for_each(|at| assert_eq!(hub.receive(1), message(at)));
    }
    assert!(in_runs > 2000, "only {in_runs} of 4000 came in runs");
    assert_eq!(hub.counter("receives"), 8000);
}

#[test]
fn try_send_sends_nothing_when_it_says_no_and_send_then_finds_the_room() {
    let _watchdog = watchdog();
    let (mut hub, mut spoke) = Node::pair();
    let too_long = vec![0; spoke.limits(0).max_message + 1];
    assert!(!spoke.btl.try_send(Peer(2), KIND, &[], b"not connected"));
    assert!(!spoke.btl.try_send(Peer(0), KIND, &[], &too_long));
    let accepted = |&seed: &u64| spoke.btl.try_send(Peer(0), KIND, &[], &pattern(seed, 1000));
    let count = (0..).take_while(accepted).count() as u64;
    assert!(count > 200, "only {count} messages filled the ring");
    (0..count).for_each(|seed| assert_eq!(hub.receive(1), pattern(seed, 1000)));
    spoke.btl.send(Peer(0), KIND, &[], &pattern(count + 1, 1000)).unwrap();
    assert_eq!(hub.receive(1), pattern(count + 1, 1000));
}

#[test]
fn any_mix_of_lengths_and_pauses_survives_many_laps() {
    let _watchdog = watchdog();
    let all = [Stores::Plain, Stores::Reserving, Stores::Claiming, Stores::Streaming];
    for (stores, of_reader) in all.into_iter().flat_map(|one| all.map(|other| (one, other))) {
        let sender = send_any_mix(stores, of_reader);
        assert!(sender.counter("ring_full") > 40);
        let claims = matches!(stores, Stores::Claiming | Stores::Streaming);
        assert_eq!(sender.counter("claiming"), u64::from(claims));
        assert_eq!(sender.counter("reserving"), u64::from(stores == Stores::Reserving));
        let streams = stores == Stores::Streaming && cfg!(target_arch = "x86_64");
        assert_eq!(sender.counter("streamed_records") > 0, streams);
    }
}

fn send_any_mix(of_sender: Stores, of_reader: Stores) -> Node {
    let (mut hub, mut spoke) = Node::pair_with(of_reader, of_sender);
    let (mut rng, longest) = (fastrand::Rng::with_seed(7), spoke.limits(0).max_message);
    let mut sent = std::collections::VecDeque::new();
    for seed in 0..4_000 {
        let most = [24, 100, 3000, longest][rng.usize(..4)];
        let message = pattern(seed, rng.usize(..=most));
        let (head, body) = message.split_at(rng.usize(..=message.len().min(40)));
        let accepted = spoke.btl.send(Peer(0), KIND, head, body).is_ok();
        assert!(accepted || !sent.is_empty(), "an empty ring refused {} bytes", message.len());
        sent.extend(accepted.then_some(message));
        if !accepted {
            sent.drain(..rng.usize(1..=sent.len())).for_each(|m| assert_eq!(hub.receive(1), m));
        }
        if rng.bool() {
            // The empty polls after a message are when a sender claims lines.
            hub.send(1, b"reply");
            spoke.receive(0);
            (0..rng.usize(1..40)).for_each(|_| _ = spoke.step());
        }
    }
    spoke
}

#[test]
fn a_corrupt_ring_fails_that_peer_only() {
    let _watchdog = watchdog();
    let (mut hub, mut good) = Node::pair();
    // A length beyond the ring is caught at once, and a wrong stamp at the goodbye. The top bit
    // makes a message look like a piece of a get: one too short, or one that nobody asked for.
    for (peer, len, damage) in
        [(2, 8, 0xff << 56), (3, 8, 0xff00), (4, 8, 1 << 63), (5, 100, 1 << 63)]
    {
        let mut bad = Node::spoke(peer, &mut hub);
        bad.send(0, b"sound");
        // SAFETY: the header is in the ring, which nobody is reading now.
        unsafe { *bad.send_and_locate(0, len) ^= damage };
        assert!(bad.btl.close().is_ready());
        assert_eq!(hub.receive(peer), b"sound");
        let error = hub.end(peer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
        assert!(hub.log(peer).messages.is_empty());
    }
    good.send(0, b"still here");
    assert_eq!(hub.receive(1), b"still here");
}

#[test]
fn idle_rings_leave_the_poll_and_come_back_with_their_next_message() {
    let _watchdog = watchdog();
    let mut hub = Node::open(0, &config());
    // Some of these share a bit of the doorbell.
    let peers = (1..20).chain([65, 129, 4095]);
    let mut spokes: Vec<_> = peers.map(|peer| (peer, Node::spoke(peer, &mut hub))).collect();
    for _ in 0..2 {
        while hub.counter("hot_rings") > 1 {
            hub.step();
        }
        for (peer, spoke) in &mut spokes {
            spoke.send(0, b"awake");
            assert!(hub.step(), "the first poll missed peer {peer}");
            assert_eq!(hub.receive(*peer), b"awake");
        }
    }
    let total = |name| spokes.iter().map(|(_, spoke)| spoke.counter(name)).sum::<u64>();
    assert!(total("doorbells") >= 2 * (spokes.len() as u64 - 1));
    assert_eq!(hub.counter("small_rings"), spokes.len() as u64 - 8);
}

#[test]
fn a_steady_message_needs_no_allocation_fence_or_system_call() {
    let _watchdog = watchdog();
    let (mut hub, mut spoke) = Node::pair();
    let (fenced, wakeups) = (spoke.counter("fenced_sends"), spoke.counter("wakeups"));
    let (checks, start) = (hub.counter("socket_checks"), std::time::Instant::now());
    let ((), usage) = CountingAllocator::measure(|| {
        for _ in 0..100_000 {
            spoke.btl.send(Peer(0), KIND, &[1; 8], &[2; 8]).unwrap();
            assert!(matches!(hub.btl.poll(), Some(Event::Message { .. })));
            assert!(hub.btl.poll().is_none());
        }
    });
    assert_eq!(usage.allocations, 0);
    assert_eq!((spoke.counter("wakeups"), hub.counter("wakeups")), (wakeups, 0));
    let unavoidable = 100_000 * hub.counter("membarrier_denied");
    assert_eq!(spoke.counter("fenced_sends") - fenced, unavoidable);
    // One for each tick of the clock, which is a millisecond at the least.
    assert!(hub.counter("socket_checks") - checks <= start.elapsed().as_millis() as u64 + 3);
}

#[test]
fn senders_start_to_fence_when_membarrier_is_denied_midway() {
    processes(2, |me| {
        let mut node = Node::star(me, &config());
        if me.rank() == 0 {
            deny_syscalls(&[libc::SYS_membarrier], libc::EPERM);
            while node.btl.arm() != Armed::Idle {
                node.step();
            }
            assert_eq!(node.counter("membarrier_denied"), 1);
        }
        me.barrier();
        for _ in 0..500 {
            node.send(1 - me.rank(), b"ping");
            node.receive(1 - me.rank());
        }
        assert!(me.rank() == 0 || node.counter("fenced_sends") == 500);
    });
}

#[test]
fn settings_out_of_range_are_refused() {
    let changes: [fn(&mut Config); 5] = [
        |config| config.ring_size = 0,
        |config| config.ring_size = usize::MAX,
        |config| config.ptracer = Some(0),
        |config| config.ptracer = Some(1 << 31),
        // The kernel would read this one as "everyone".
        |config| config.ptracer = Some(u32::MAX),
    ];
    for change in changes {
        let mut config = Config::default();
        change(&mut config);
        let error = SmBtl::open(Identity::new(Peer(0), 2), &config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{config:?}");
    }
}
