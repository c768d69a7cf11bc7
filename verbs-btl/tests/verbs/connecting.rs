//! Making and ending connections.

use std::collections::BTreeSet;

use btl::{Btl, ErrorKind, Identity, Peer};
use verbs_btl::Config;

use crate::rig::*;

#[test]
fn crossed_connects_make_one_connection_whoever_is_ahead() {
    let rig = Rig::new();
    for (first, lead) in [0, 1].into_iter().flat_map(|first| (0..4).map(move |lead| (first, lead)))
    {
        let mut nodes = rig.nodes(2);
        dial(&mut nodes, first, 1 - first);
        for _ in 0..lead {
            // After `arm`, a poll reads the connection manager.
            nodes[first as usize].arm();
            nodes[first as usize].step();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        dial(&mut nodes, 1 - first, first);
        await_connection(&mut nodes, 0, 1);
        pass(&mut nodes, 0, 1, b"ping");
        pass(&mut nodes, 1, 0, b"pong");
        until(&mut nodes, |nodes| nodes.iter().all(|node| node.count("connections") == 1));
        assert!(nodes.iter().all(|node| node.count("receives") == 1));
    }
    assert_eq!(rig.model.as_ref().map_or(0, verbs_model::Model::stalls), 0);
    rig.assert_nothing_leaked();
}

#[test]
fn ranks_on_one_address_each_advertise_the_port_that_they_got() {
    let rig = Rig::new();
    let mut nodes = rig.star(6);
    let port = |node: &Node| {
        node.describe().lines().next().unwrap().rsplit(' ').next().unwrap().parse::<u16>().unwrap()
    };
    assert_eq!(nodes.iter().map(port).filter(|&port| port != 0).collect::<BTreeSet<_>>().len(), 6);
    for to in 2..6 {
        join(&mut nodes, 1, to);
        pass(&mut nodes, 1, to, &to.to_ne_bytes());
    }
}

#[test]
fn a_request_with_the_wrong_key_is_refused_and_counted() {
    let rig = Rig::new();
    let mut nodes = rig.nodes(2);
    let mut address = nodes[0].address().to_vec();
    // The key comes last.
    *address.last_mut().unwrap() ^= 1;
    nodes[1].connect(Peer(0), &address).unwrap();
    until(&mut nodes, |nodes| !nodes[1].ends.is_empty());
    assert!(nodes[1].ends[&0].contains("refused our key"), "{:?}", nodes[1].ends);
    // A driver may lose a refusal's reason, and then the request is made again.
    let requests = nodes[1].count("dials");
    assert_eq!((nodes[0].count("strangers"), nodes[0].count("connections")), (requests, 0));
    assert!(requests == 1 || rig.model.is_none());
    assert!(nodes[0].limits.is_empty() && nodes[0].ends.is_empty());
}

#[test]
fn a_busy_peer_is_waited_for_once_its_host_has_answered_a_probe() {
    let mut rig = Rig::new();
    if rig.model.is_some() {
        rig.config.connect_timeout = std::time::Duration::from_millis(10);
    }
    let mut nodes = rig.nodes(2);
    dial(&mut nodes, 0, 1);
    until(&mut nodes[..1], |nodes| {
        assert!(nodes[0].ends.is_empty(), "{:?}", nodes[0].ends);
        nodes[0].describe().contains("Requested(Works)")
    });
    if let Some(model) = &rig.model {
        model.expire_requests();
        until(&mut nodes[..1], |nodes| nodes[0].count("dials") == 2);
    }
    await_connection(&mut nodes, 0, 1);
    pass(&mut nodes, 1, 0, b"at last");
}

#[test]
fn closing_or_dropping_in_any_state_ends_and_leaks_nothing() {
    let rig = Rig::new();
    for (rounds, leaver, closes) in
        (0..7).flat_map(|n| [(n, 0, true), (n, 1, true), (n, n % 2, false)])
    {
        let mut nodes = rig.nodes(2);
        dial(&mut nodes, 0, 1);
        // Each round takes the handshake one step further, and leaves the next event unread.
        for round in 0..rounds {
            nodes[round % 2].arm();
            nodes[round % 2].step();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        let mut leaving = [nodes.swap_remove(leaver)];
        if closes {
            until(&mut leaving, |nodes| nodes[0].close().is_ready());
        }
        // On iWARP a drop waits for the answer to a request, which only the other node can give.
        std::thread::scope(|scope| {
            let dropping = scope.spawn(move || drop(leaving));
            until(&mut nodes, |_| dropping.is_finished());
        });
        if leaver == 1 {
            until(&mut nodes, |nodes| !nodes[0].ends.is_empty());
        }
        until(&mut nodes, |nodes| nodes[0].close().is_ready());
        drop(nodes);
        rig.assert_nothing_leaked();
    }
}

#[test]
fn an_orderly_close_by_one_side_or_both_is_no_failure() {
    let rig = Rig::new();
    for both in [false, true].repeat(5) {
        let mut nodes = rig.star(2);
        until(&mut nodes, |nodes| nodes[0].offer(1, b"last"));
        until(&mut nodes, |nodes| nodes[1].offer(0, b"last"));
        until(&mut nodes, |nodes| {
            let other = if both { nodes[1].close().is_ready() } else { !nodes[1].ends.is_empty() };
            nodes[0].close().is_ready() && other
        });
        assert!(nodes[0].ends.is_empty(), "{:?}", nodes[0].ends);
        assert_eq!(nodes[1].ends.get(&0).map(String::as_str), (!both).then_some("closed"));
    }
}

#[test]
fn transports_that_share_a_device_close_in_either_order() {
    let rig = Rig::new();
    for first in [0, 1] {
        let mut pairs = vec![rig.star(2), rig.star(2)];
        pass(&mut pairs[first], 0, 1, &[1; 2000]);
        drop(pairs.remove(first));
        pass(&mut pairs[0], 0, 1, &[2; 2000]);
        drop(pairs);
        rig.assert_nothing_leaked();
    }
}

#[test]
fn peers_with_different_settings_agree_on_the_smaller_message() {
    let mut rig = Rig::new();
    let mut nodes = vec![Node::new(rig.open(Identity::new(Peer(0), 2)))];
    rig.config.message_size = 2000;
    nodes.push(Node::new(rig.open(Identity::new(Peer(1), 2))));
    join(&mut nodes, 0, 1);
    assert_eq!((nodes[0].limits[&1].max_message, nodes[1].limits[&0].max_message), (2000, 2000));
    pass(&mut nodes, 0, 1, &[7; 2000]);
}

#[test]
fn a_host_without_the_library_has_no_endpoints_and_says_why() {
    let mut config = Config::default();
    // SAFETY: no such file exists.
    unsafe { config.set_library("librdmacm-missing.so") };
    let opened = verbs_btl::open(&config, |_| unreachable!()).unwrap();
    let [reason] = &opened.unavailable[..] else { panic!("{opened:?}") };
    assert!(opened.endpoints.is_empty() && reason.device.is_none());
    assert_eq!(reason.error.kind(), ErrorKind::Unsupported);
    let words = reason.error.to_string();
    assert!(
        words.contains("librdmacm-missing.so") && words.contains("install rdma-core"),
        "{words}"
    );
}

#[test]
fn a_setting_out_of_range_is_named() {
    let mut config = Config::default();
    config.receive_buffers = 3;
    let error = verbs_btl::open(&config, |_| unreachable!()).unwrap_err();
    assert_eq!(error.to_string(), "receive_buffers is 3; it must be from 4 to 16384");
}
