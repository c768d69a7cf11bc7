//! Ranks in containers. `cargo xtask test sm` runs these with the right to make namespaces.

use std::io;

use btl::{Btl, ErrorKind};
use testkit::{pattern, processes};

use crate::descriptors::deaths_show_although_forked_children_hold_the_sockets;
use crate::node::{Node, config, fork, join};

fn unshare(namespace: libc::c_int) {
    // SAFETY: no descriptor table is unshared, so every descriptor stays valid.
    assert_eq!(unsafe { libc::unshare(namespace) }, 0, "{}", io::Error::last_os_error());
}

#[test]
#[ignore = "makes namespaces: cargo xtask test sm"]
fn between_separate_pid_namespaces_data_arrives_by_copy() {
    processes(2, |me| {
        unshare(libc::CLONE_NEWPID);
        // Each side is pid 1 to itself, so a pid taken on trust would name the wrong process.
        join(fork(|| {
            let mut node = Node::star(me, &sm_btl::Config::default());
            if me.rank() == 0 {
                (1..3).for_each(|seed| node.send_large(1, seed));
                assert_eq!(node.end(1).unwrap_err().kind(), ErrorKind::Lost);
            } else {
                (1..3).for_each(|seed| assert!(!node.receive_large(0, seed)));
            }
            assert_eq!(node.counter("declined_namespace"), 1);
            std::mem::forget(node);
        }));
    });
}

#[test]
#[ignore = "makes namespaces: cargo xtask test sm"]
fn a_getter_that_can_see_into_the_owners_pid_namespace_copies_alone() {
    processes(2, |me| {
        let open = || Node::star(me, &sm_btl::Config::default());
        if me.rank() == 1 {
            return assert!(open().receive_large(0, 1));
        }
        unshare(libc::CLONE_NEWPID);
        join(fork(|| {
            let mut node = open();
            node.send_large(1, 1);
            assert_eq!(node.counter("bytes_helped"), 0);
        }));
    });
}

#[test]
#[ignore = "makes namespaces: cargo xtask test sm"]
fn deaths_show_to_a_listener_that_cannot_see_its_initiators_pids() {
    deaths_show_although_forked_children_hold_the_sockets(|listen| {
        unshare(libc::CLONE_NEWPID);
        join(fork(listen));
    });
}

#[test]
#[ignore = "makes namespaces: cargo xtask test sm"]
fn another_network_namespace_is_unreachable() {
    processes(1, |_| {
        let hub = Node::open(0, &config());
        unshare(libc::CLONE_NEWNET);
        let mut spoke = Node::open(1, &config());
        spoke.dial(0, hub.btl.address());
        assert_eq!(spoke.end(0).unwrap_err().kind(), ErrorKind::Unreachable);
    });
}

#[test]
#[ignore = "makes namespaces: cargo xtask test sm"]
fn rings_larger_than_a_tiny_dev_shm_work() {
    processes(1, |_| {
        unshare(libc::CLONE_NEWNS);
        // The first keeps the second inside the new namespace.
        for arguments in ["--make-rprivate /", "-t tmpfs -o size=1m tmpfs /dev/shm"] {
            let mount = std::process::Command::new("mount").args(arguments.split(' ')).status();
            assert!(mount.unwrap().success());
        }
        let mut config = config();
        config.ring_size = 4 << 20;
        let (mut hub, mut spoke) = (Node::open(0, &config), Node::open(1, &config));
        spoke.dial(0, hub.btl.address());
        for message in (0..100).map(|seed| pattern(seed, 100_000)) {
            spoke.send(0, &message);
            assert_eq!(hub.receive(1), message);
        }
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
    });
}
