//! Owners that leave, or cut a peer off, while a region is still exposed.

use std::time::Duration;

use btl::{Access, Btl, Outcome, Peer, Rma};
use testkit::{assert_pattern, pattern, processes};

use crate::node::{LARGE, Node, config};

#[test]
fn a_get_from_an_owner_that_closes_and_reuses_the_region_is_true_or_fails() {
    processes(2, |me| {
        let (source, mut data) = (pattern(1, LARGE), vec![0; LARGE]);
        for round in 0..12 {
            let mut node = Node::star(me, &config());
            // In the first round the get starts late, and in the second it stands still midway.
            if me.rank() == 0 {
                data.copy_from_slice(&source);
                let (_, key) = node.expose(1, &mut data, Access::Get).unwrap();
                me.all_gather(&key);
                me.barrier();
                (0..round % 3).for_each(|_| _ = node.step());
                std::thread::sleep(Duration::from_micros(200) * round);
                assert!(node.btl.close().is_ready(), "close waits for an exposure");
                drop(node);
                data.fill(0xee);
                me.barrier();
                continue;
            }
            let key = me.all_gather(&[]).remove(0);
            data.fill(0);
            let outcome = if round < 2 {
                let started = (round == 1).then(|| node.get(0, &key, &mut data));
                while round == 1 && node.counter("bytes_read") == 0 {
                    node.step();
                }
                me.barrier();
                me.barrier();
                started
                    .unwrap_or_else(|| node.get(0, &key, &mut data))
                    .and_then(|()| node.completion())
            } else {
                me.barrier();
                let outcome = node.get(0, &key, &mut data).and_then(|()| node.completion());
                me.barrier();
                outcome
            };
            assert!(round >= 2 || outcome.is_err());
            outcome.iter().for_each(|()| assert_pattern(1, &data));
        }
    });
}

#[test]
fn a_region_comes_back_from_a_peer_that_is_cut_off_and_makes_no_call() {
    processes(2, |me| {
        let (mut data, mut other) = (pattern(1, LARGE), vec![0; 100]);
        let mut node = Node::star(me, &config());
        if me.rank() == 1 {
            let key = me.all_gather(&[]).remove(0);
            node.get(0, &key, &mut data).unwrap();
            me.barrier();
            me.barrier();
            return assert!(node.completion().is_err() && node.end(0).is_err());
        }
        let (readable, key) = node.expose(1, &mut data, Access::Get).unwrap();
        let (writable, _) = node.expose(1, &mut other, Access::Put).unwrap();
        me.all_gather(&key);
        me.barrier();
        node.btl.disconnect(Peer(1));
        for exposure in [readable, writable] {
            assert!(node.btl.withdraw(exposure, Outcome::Abandoned).is_ready());
        }
        me.barrier();
    });
}
