//! What only real sockets, threads and processes can show.

use std::net::UdpSocket;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use btl::{Armed, Btl, Event, Kind, Peer, SendError};
use testkit::{processes, watchdog};
use usnic_btl::{Config, Usnic, udp};

use crate::common::*;
use crate::lossy::Lossy;

fn lossy(me: u32, loss: f64) -> Usnic<Lossy> {
    let carrier = losing(carrier(&udp::Config::loopback()), me, loss);
    Usnic::new(carrier, of_two(me), Config::default()).unwrap()
}

#[test]
fn a_hundred_small_sends_survive_loss_while_their_sender_sleeps() {
    processes(2, |me| {
        let mut btl = lossy(me.rank(), 0.3);
        let addresses = me.all_gather(btl.address());
        btl.connect(Peer(me.rank() ^ 1), &addresses[me.rank() as usize ^ 1]).unwrap();
        connected(&mut btl);
        for seed in 0..100 {
            if me.rank() == 0 { send(&mut btl, 1, seed, 500) } else { receive(&mut btl, seed, 500) }
        }
        me.barrier();
        if me.rank() == 0 {
            let repairs = counter(&btl, "fast_retransmits") + counter(&btl, "timeout_retransmits");
            assert!(repairs > 0 && counter(&btl, "background_turns") > 0);
        }
    });
}

#[test]
fn a_peer_that_makes_no_call_for_longer_than_the_timeout_is_alive() {
    let _watchdog = watchdog();
    let mut config = Config::default();
    config.timeout = Duration::from_millis(500);
    let open = |me| Usnic::new(carrier(&udp::Config::loopback()), of_two(me), config).unwrap();
    let (mut left, mut right) = (open(0), open(1));
    join(&mut left, &mut right);
    // So many heartbeats take longer than the time-out.
    while counter(&left, "acks_received") + counter(&right, "acks_received") < 40 {
        thread::sleep(config.timeout / 8);
    }
    send(&mut left, 1, 1, 8);
    receive(&mut right, 1, 8);
}

#[test]
fn room_that_the_background_thread_finds_is_still_news_after_a_poll() {
    let _watchdog = watchdog();
    let mut config = Config::default();
    config.window = Config::MIN_WINDOW;
    let open = |me| Usnic::new(carrier(&udp::Config::loopback()), of_two(me), config).unwrap();
    let (mut left, mut right) = (open(0), open(1));
    let wait = |done: &dyn Fn() -> bool| {
        while !done() {
            thread::sleep(Duration::from_millis(1));
        }
    };
    join(&mut left, &mut right);
    (0..2).for_each(|seed| send(&mut left, 1, seed, 100_000));
    wait(&|| counter(&left, "send_buffers") == 0);
    assert_eq!(left.send(Peer(1), Kind(0), &[], &[0; 100_000]), Err(SendError::Busy));
    while left.arm() == Armed::Ready {
        assert!(left.poll().is_none());
    }

    (0..2).for_each(|seed| receive(&mut right, seed, 100_000));
    right.flush();
    let acks = counter(&right, "acks_sent");
    wait(&|| counter(&left, "acks_received") >= acks);
    assert!(left.poll().is_none());
    assert_eq!(left.arm(), Armed::Ready);
}

#[test]
fn a_killed_peer_is_reported_by_its_closed_port() {
    processes(2, |me| {
        let mut btl = open(of_two(me.rank()));
        let addresses = me.all_gather(btl.address());
        if me.rank() == 0 {
            btl.connect(Peer(1), &addresses[1]).unwrap();
        }
        connected(&mut btl);
        me.barrier();
        if me.rank() == 1 {
            me.die();
        }
        // Should another test have got the port meanwhile, its answer says the same.
        let error = failure(&mut btl).1.to_string();
        assert!(error.contains("nothing listens") || error.contains("restarted"), "{error}");
    });
}

#[test]
fn old_and_damaged_datagrams_at_a_reused_port_are_dropped_and_counted() {
    // In a process of its own, so that no other test's fork keeps the port open.
    processes(1, |_| {
        let mut config = udp::Config::loopback();
        let udp = carrier(&config);
        let (port, (copies, copied)) = (udp.local_addr(), mpsc::channel());
        let mut recorder = losing(udp, 0, 0.0);
        recorder.copies = Some(copies);
        let mut right = Usnic::new(recorder, of_two(1), Config::default()).unwrap();
        let mut left = open(of_two(0));
        join(&mut left, &mut right);
        send(&mut left, 1, 1, 10_000);
        receive(&mut right, 1, 10_000);
        drop((right, left));

        config.port = port.port();
        let mut right = Usnic::new(carrier(&config), of_two(1), Config::default()).unwrap();
        let mut left = open(of_two(0));
        join(&mut left, &mut right);
        let (old, replayer): (Vec<_>, _) =
            (copied.iter().collect(), UdpSocket::bind("127.0.0.1:0").unwrap());
        for datagram in &old {
            replayer.send_to(datagram, port).unwrap();
            replayer.send_to(&datagram[..datagram.len() - 1], port).unwrap();
        }
        replayer.send_to(&[], port).unwrap();
        send(&mut left, 1, 2, 10_000);
        receive(&mut right, 2, 10_000);
        let dropped = |name| counter(&right, name) as usize;
        assert!(old.len() > 8 && dropped("foreign_datagrams") >= old.len());
        assert_eq!((dropped("corrupt_datagrams"), dropped("receives")), (old.len(), 1));
    });
}

#[test]
fn a_ping_pong_draws_on_the_pools_and_gives_everything_back() {
    let _watchdog = watchdog();
    let (mut left, mut right) = (open(of_two(0)), open(of_two(1)));
    assert_eq!(counter(&left, "send_pool_bytes") + counter(&left, "reassembly_pool_bytes"), 0);
    join(&mut left, &mut right);
    for seed in 0..100 {
        send(&mut left, 1, seed, 100_000);
        receive(&mut right, seed, 100_000);
        send(&mut right, 0, seed, 100_000);
        receive(&mut left, seed, 100_000);
    }
    close(&mut left);
    next(&mut right, |event| assert!(matches!(event, Event::Closed { .. }), "{event:?}"));
    left.poll();
    for btl in [&left, &right] {
        assert!((100_000..2 << 20).contains(&counter(btl, "reassembly_pool_bytes")));
        assert!(counter(btl, "chunks_received") > 100);
        assert_eq!(counter(btl, "send_buffers") + counter(btl, "reassembly_buffers"), 0);
    }
}

/// Sends 1 MB, and returns the sender's counters of these names.
fn stream<const N: usize>(mut left: impl Btl, mut right: impl Btl, names: [&str; N]) -> [u64; N] {
    join(&mut left, &mut right);
    (0..10).for_each(|seed| send(&mut left, 1, seed, 100_000));
    (0..10).for_each(|seed| receive(&mut right, seed, 100_000));
    names.map(|name| counter(&left, name))
}

#[test]
fn datagrams_leave_in_batches() {
    let _watchdog = watchdog();
    let [datagrams, calls] = stream(lossy(0, 0.0), lossy(1, 0.0), ["datagrams_sent", "send_calls"]);
    assert!(datagrams > 3 * calls, "{datagrams} datagrams in {calls} calls");
}

#[test]
fn data_flows_where_batched_calls_are_forbidden() {
    for errno in [libc::ENOSYS, libc::EPERM] {
        processes(1, |_| {
            testkit::deny_syscalls(&[libc::SYS_sendmmsg, libc::SYS_recvmmsg], errno);
            assert_eq!(
                stream(lossy(0, 0.0), lossy(1, 0.0), ["batched_calls", "send_errors"]),
                [0, 0]
            );
        });
    }
}

#[test]
fn data_flows_where_the_kernel_refuses_segmentation() {
    let _watchdog = watchdog();
    let udp = carrier(&udp::Config::loopback());
    // The kernel segments nothing for a socket that sends no checksums.
    set_option(&udp, (libc::SOL_SOCKET, libc::SO_NO_CHECK), 1);
    let left = Usnic::new(udp, of_two(0), Config::default()).unwrap();
    assert_eq!(stream(left, lossy(1, 0.0), ["segmentation_offload", "send_errors"]), [0, 0]);
}

#[test]
fn a_greeting_waits_for_memory_to_be_written_in() {
    let _watchdog = testkit::watchdog();
    let (mut left, mut right) = (open(of_two(0)), open(of_two(1)));
    let connect = || left.connect(Peer(1), right.address());
    testkit::OutOfMemory::of_at_least(16 << 10).during(connect).0.unwrap();
    assert_eq!(counter(&left, "out_of_memory"), 1);
    // The background thread, which has memory, takes it from here.
    connected(&mut right);
    connected(&mut left);
}
