//! A second endpoint with a number that an earlier one has used.

use btl::{Btl, Identity, Kind, Peer, SendError};

use crate::rig::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Closed,
    Killed,
    CutOff,
    Alive,
}

fn open(rig: &Rig, me: u32) -> Node {
    Node::new(rig.open(Identity::new(Peer(me), 2)))
}

/// Requires that a new peer 1 is turned down, and so can send nothing that would be lost.
fn assert_second_life_fails(rig: &Rig, nodes: &mut Vec<Node>) {
    nodes.push(open(rig, 1));
    dial(nodes, 1, 0);
    until(nodes, |nodes| !(nodes[1].ends.is_empty() && nodes[1].limits.is_empty()));
    let mut second = nodes.pop().unwrap();
    assert!(second.limits.is_empty() && second.ends[&0] != "closed", "{:?}", second.ends);
    assert_eq!(second.send(Peer(0), Kind(0), &[], b"lost"), Err(SendError::NotConnected));
}

#[test]
fn a_second_life_is_turned_down_whatever_became_of_the_first() {
    let rig = Rig::shared();
    for fate in [Fate::Closed, Fate::Killed, Fate::CutOff, Fate::Alive] {
        testkit::processes(2, |me| {
            let mut nodes = vec![open(&rig, me.rank())];
            let addresses = me.all_gather(nodes[0].address());
            if me.rank() == 1 {
                nodes[0].connect(Peer(0), &addresses[0]).unwrap();
                until(&mut nodes, |nodes| !nodes[0].limits.is_empty());
                until(&mut nodes, |nodes| nodes[0].offer(0, b"first"));
                until(&mut nodes, |nodes| !nodes[0].inbox.is_empty());
                me.barrier();
                match fate {
                    Fate::Closed => {}
                    Fate::Killed => me.die(),
                    Fate::CutOff => return me.barrier(),
                    Fate::Alive => {
                        me.barrier();
                        until(&mut nodes, |nodes| nodes[0].offer(0, b"still here"));
                    }
                }
                return until(&mut nodes, |nodes| nodes[0].close().is_ready());
            }

            until(&mut nodes, |nodes| nodes[0].inbox.pop_front().is_some());
            until(&mut nodes, |nodes| nodes[0].offer(1, b"heard"));
            me.barrier();
            if fate == Fate::CutOff {
                nodes[0].disconnect(Peer(1));
            }
            assert_second_life_fails(&rig, &mut nodes);
            if matches!(fate, Fate::CutOff | Fate::Alive) {
                me.barrier();
            }
            if fate != Fate::CutOff {
                until(&mut nodes, |nodes| !nodes[0].ends.is_empty());
                assert_eq!(nodes[0].ends[&1] == "closed", fate != Fate::Killed);
            }
            assert_second_life_fails(&rig, &mut nodes);
            let last = (fate == Fate::Alive).then(|| (1, b"still here".to_vec()));
            assert_eq!(nodes[0].inbox, Vec::from_iter(last));
        });
    }
}
