//! When the heap has run out. A list that grew regardless would abort these tests.

use btl::{Access, Btl, ErrorKind, Event, Identity, Outcome, Peer, Rma};
use testkit::{OutOfMemory, assert_pattern, pattern};

use crate::rig::*;

/// Spares error messages, and the registration cache's records.
const LISTS: OutOfMemory = OutOfMemory::of_at_least(400);

#[test]
fn transfers_and_exposures_without_memory_are_declined_and_those_before_them_end_well() {
    const COUNT: usize = 200;
    for ends_well in [true, false] {
        let mut rig = Rig::model(|_| ());
        rig.config.cache = false;
        let mut nodes = rig.star(2);
        let (mut exposed, mut local) = (pattern(1, COUNT * 8), vec![0; COUNT * 8]);
        let (mut exposures, mut declined) = (Vec::new(), [0, 0]);
        for (theirs, ours) in exposed.chunks_mut(8).zip(local.chunks_mut(8)) {
            let mut offer = || expose(&mut nodes, host(theirs), Access::Get);
            let first = LISTS.during(&mut offer).0.inspect_err(|_| declined[0] += 1);
            let (exposure, key) = first.or_else(|_| offer()).unwrap();
            let mut get = || start(&mut nodes, &key, host(ours), Access::Get);
            let first = LISTS.during(&mut get).0.inspect_err(|_| declined[1] += 1);
            first.or_else(|_| get()).unwrap();
            exposures.push(exposure);
        }
        assert!(!declined.contains(&0));
        assert_eq!([0, 1].map(|at| nodes[at].count("out_of_memory")), declined);

        nodes[1].finished.reserve(COUNT);
        LISTS.during(|| {
            if !ends_well {
                nodes[1].disconnect(Peer(0));
            }
            until(&mut nodes, |nodes| nodes[1].finished.len() == COUNT);
            for &exposure in &exposures {
                assert!(nodes[0].withdraw(exposure, Outcome::Released).is_ready());
            }
            if ends_well {
                release(&mut nodes, exposures[0]);
            }
        });
        assert!(nodes[1].finished.iter().all(|done| done.result.is_ok() == ends_well));
        if ends_well {
            assert_pattern(1, &local);
        }
        drop(nodes);
        rig.assert_nothing_leaked();
    }
}

#[test]
fn messages_flow_through_the_buffers_that_a_connection_has() {
    let rig = Rig::model(|_| ());
    let (mut nodes, mut sent, mut received) = (rig.star(2), 0_u64, 0_u64);
    let [sender, receiver] = &mut nodes[..] else { unreachable!() };
    let mut message = [0; 1000];
    OutOfMemory::TOTAL.during(|| {
        while received < 300 {
            // Short ones use up the credit, which asks for more buffers. Long ones need a buffer.
            while {
                message[..8].copy_from_slice(&sent.to_ne_bytes());
                sender.offer(1, &message[..if sent % 50 == 0 { 1000 } else { 8 }])
            } {
                sent += 1;
            }
            assert!(sender.poll().is_none());
            if let Some(Event::Message { data, .. }) = receiver.poll() {
                assert_eq!(data[..8], received.to_ne_bytes());
                received += 1;
            }
        }
    });
    assert!(receiver.count("out_of_memory") > 0);
}

#[test]
fn connecting_without_memory_fails_on_either_side_and_can_be_tried_again() {
    let rig = Rig::model(|_| ());
    let open = |me| Node::new(rig.open(Identity::new(Peer(me), 2)));
    let mut nodes = [open(0), open(1)];
    let address = nodes[1].address().to_vec();
    let error = LISTS.during(|| nodes[0].connect(Peer(1), &address)).0.unwrap_err();
    assert_eq!((error.kind(), nodes[0].count("out_of_memory")), (ErrorKind::Exhausted, 1));

    // The acceptor fails for the peer's record, then the connector for its send queue's.
    for (short_of_memory, words) in [(1, "has none left"), (0, "no memory for another connection")]
    {
        dial(&mut nodes, 0, 1);
        let error = loop {
            let poll = |node: &mut Node| match node.poll() {
                Some(Event::Unreachable { error, .. }) => Some(error),
                other => other.map(|event| panic!("{event:?}")),
            };
            let first = LISTS.during(|| poll(&mut nodes[short_of_memory])).0;
            if let Some(error) =
                first.or_else(|| (short_of_memory == 1).then(|| poll(&mut nodes[0]))?)
            {
                break error;
            }
        };
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_eq!([0, 1].map(|at| nodes[at].count("out_of_memory")), [2, 1]);
    join(&mut nodes, 0, 1);
    pass(&mut nodes, 0, 1, b"at last");
}

#[test]
fn many_peers_can_end_at_once_without_memory() {
    const PEERS: u32 = 40;
    let mut rig = Rig::model(|_| ());
    rig.shrink();
    rig.config.completion_entries = 1024;
    let mut nodes = rig.star(PEERS);
    nodes.truncate(1);
    let (hub, mut failed) = (&mut nodes[0], 0);
    LISTS.during(|| {
        while failed < PEERS - 1 {
            failed += u32::from(matches!(hub.poll(), Some(Event::Failed { .. })));
        }
        assert!(hub.close().is_ready());
    });
    assert_eq!((hub.count("failures"), hub.count("connections")), (failed.into(), 0));
}
