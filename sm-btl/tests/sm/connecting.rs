//! Setting up among strangers, busy peers and tight limits.

use std::fs::File;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use btl::{Btl, ErrorKind, Peer, SendError};
use rustix::process::Resource;
use testkit::{CountingAllocator, assert_pattern, deny_syscalls, pattern, processes, watchdog};

use crate::node::{KIND, Node, config, limit};

/// Where the parts of an address start.
const VERSION: usize = 2;
const HOST: usize = 4;
const NAME: usize = 20;
const SECRET: usize = 36;

/// A plain connection to the listener of one of this test's endpoints.
fn call(node: &Node) -> UnixStream {
    let name = u128::from_be_bytes(node.btl.address()[NAME..SECRET].try_into().unwrap());
    let name = SocketAddr::from_abstract_name(format!("tagwire-sm-{name:032x}")).unwrap();
    UnixStream::connect_addr(&name).unwrap()
}

fn altered(node: &Node, at: usize) -> Vec<u8> {
    let mut address = node.btl.address().to_vec();
    address[at] ^= 0x40;
    address
}

#[test]
fn connecting_sending_and_leaving_need_nothing_from_the_peer() {
    let _watchdog = watchdog();
    let (mut hub, mut spoke) = (Node::open(0, &config()), Node::open(1, &config()));
    spoke.dial(0, hub.btl.address());
    (0..100).for_each(|seed| spoke.send(0, &pattern(seed, 1000)));
    assert!(spoke.btl.close().is_ready());
    drop(spoke);
    (0..100).for_each(|seed| assert_pattern(seed, &hub.receive(1)));
    assert_eq!(hub.end(1), Ok(()));
}

#[test]
fn another_host_or_version_has_no_affinity_and_is_unreachable() {
    let _watchdog = watchdog();
    let (hub, mut spoke) = (Node::open(0, &config()), Node::open(1, &config()));
    assert!(spoke.btl.affinity(hub.btl.address()).is_some());
    for (peer, at, word) in [(2, HOST, "host"), (3, VERSION, "version")] {
        assert_eq!(spoke.btl.affinity(&altered(&hub, at)), None);
        spoke.dial(peer, &altered(&hub, at));
        let error = spoke.end(peer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains(word), "{error}");
    }
}

#[test]
fn a_wrong_secret_gets_no_message_in_and_no_memory_out() {
    let _watchdog = watchdog();
    let (mut hub, mut stranger) = (Node::open(0, &config()), Node::open(1, &config()));
    stranger.dial(0, &altered(&hub, SECRET));
    stranger.send(0, b"let me in");
    hub.wait(|hub| (hub.counter("strangers") == 1).then_some(()));
    assert!(stranger.end(0).unwrap_err().to_string().contains("refused"));
    assert_eq!(hub.counter("rings_made"), 0);
    assert!(hub.log(1).limits.is_none() && hub.log(1).messages.is_empty());
    // The number's real owner is still welcome.
    Node::spoke(1, &mut hub);
}

#[test]
fn silent_and_garbled_initiators_hold_up_nobody_and_few_descriptors() {
    let _watchdog = watchdog();
    let mut hub = Node::open(0, &config());
    let mut silent: Vec<_> = (0..100).map(|_| call(&hub)).collect();
    let mut garbage_senders = [1, 72, 4000].map(|len| (call(&hub), len));
    garbage_senders
        .iter_mut()
        .for_each(|(socket, len)| socket.write_all(&vec![b'x'; *len]).unwrap());
    Node::spoke(1, &mut hub);
    // There is room for eight.
    assert_eq!(hub.counter("strangers"), 100 - 8 + 3);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "the oldest was dropped");
}

fn fill_backlog(node: &Node) {
    // A socket that has been closed keeps its place in the backlog.
    let backlog = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    (0..=backlog.trim().parse().unwrap()).for_each(|_: u32| drop(call(node)));
}

#[test]
fn an_initiators_messages_do_not_wait_for_the_reply_to_go_out() {
    for closes in [false, true] {
        processes(2, |me| {
            let mut node = Node::open(me.rank(), &config());
            let addresses = me.all_gather(node.btl.address());
            if me.rank() == 1 {
                node.dial(0, &addresses[0]);
                node.send(0, b"question");
                fill_backlog(&node);
                me.barrier();
                me.barrier();
                if !closes {
                    assert_eq!(node.receive(0), b"answer");
                    assert!(node.receive_large(0, 1));
                }
                return assert_eq!(node.end(0), Ok(()));
            }
            me.barrier();
            assert_eq!(node.receive(1), b"question");
            assert_eq!(node.btl.send(Peer(1), KIND, &[], b"answer"), Err(SendError::Busy));
            assert!(!closes || node.btl.close().is_ready());
            me.barrier();
            if !closes {
                node.send(1, b"answer");
                node.send_large(1, 1);
                assert!(node.btl.close().is_ready());
            }
        });
    }
}

#[test]
fn a_full_backlog_is_waited_out() {
    processes(2, |me| {
        let mut node = Node::open(me.rank(), &config());
        let addresses = me.all_gather(node.btl.address());
        if me.rank() == 0 {
            fill_backlog(&node);
            me.barrier();
            me.barrier();
            return assert_eq!(node.receive(1), b"at last");
        }
        me.barrier();
        node.dial(0, &addresses[0]);
        assert!(!node.step() && node.counter("connect_retries") > 0);
        me.barrier();
        node.send(0, b"at last");
    });
}

#[test]
fn a_close_is_a_goodbye_to_an_initiator_that_it_has_no_means_to_answer() {
    processes(2, |me| {
        let mut node = Node::open(me.rank(), &config());
        let addresses = me.all_gather(node.btl.address());
        if me.rank() == 1 {
            node.dial(0, &addresses[0]);
            node.limits(0);
            me.barrier();
            return assert_eq!(node.end(0), Ok(()));
        }
        me.barrier();
        deny_syscalls(&[libc::SYS_sendmsg], libc::ETOOMANYREFS);
        limit(Resource::Nofile, 64);
        let _filler: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert!(node.btl.close().is_ready());
    });
}

#[test]
fn running_out_of_descriptors_is_an_error_on_both_sides_and_passes() {
    // Each process has one more descriptor to spare, so that each step is the one to fail.
    processes(6, |me| {
        let (mut hub, mut spoke) = (Node::open(0, &config()), Node::open(1, &config()));
        spoke.dial(0, hub.btl.address());
        spoke.send(0, b"in time?");
        limit(Resource::Nofile, 64);
        let mut filler: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        filler.truncate(filler.len() - me.rank() as usize);

        hub.wait(|hub| {
            let log = hub.log(1);
            (log.end.is_some() || !log.messages.is_empty()).then_some(())
        });
        drop(filler);
        if let Some(end) = hub.log(1).end.clone() {
            assert!(end.unwrap_err().to_string().contains("ulimit -n"));
            assert!(spoke.end(0).is_err() && me.rank() < 3);
        } else {
            assert!(me.rank() > 1);
        }
        Node::spoke(2, &mut hub);
    });
}

#[test]
fn a_lack_of_shared_memory_is_an_error_at_set_up() {
    processes(2, |me| {
        let mut nodes = [0, 1, 2].map(|number| Node::open(number, &config()));
        let address = nodes[0].btl.address().to_vec();
        nodes[1].dial(0, &address);
        if me.rank() == 0 {
            deny_syscalls(&[libc::SYS_fallocate], libc::ENOSPC);
        } else {
            limit(Resource::Fsize, 4096);
        }
        let error = nodes[2].btl.connect(Peer(0), &address).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        assert_eq!(nodes[0].end(1).unwrap_err().kind(), ErrorKind::Exhausted);
        assert_eq!(nodes[1].end(0).unwrap_err().kind(), ErrorKind::Lost);
    });
}

#[test]
fn a_connected_peer_takes_under_a_kibibyte_of_heap() {
    let _watchdog = watchdog();
    let mut hub = Node::open(0, &config());
    let mut spokes: Vec<_> = (1..=32).map(|peer| Node::open(peer, &config())).collect();
    spokes.iter_mut().for_each(|spoke| spoke.dial(0, hub.btl.address()));
    let ((), usage) = CountingAllocator::measure(|| (1..=32).for_each(|peer| _ = hub.limits(peer)));
    assert!(usage.held < 32 << 10, "{usage:?}");
}
