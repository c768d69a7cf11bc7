//! A second endpoint with a number that an earlier one has used.

use btl::{Btl, Event, Kind, Peer, SendError};

use crate::common::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Closed,
    Killed,
    CutOff,
    Alive,
}

/// Requires that a new peer 1 is turned down, and so can send nothing that would be lost.
fn assert_second_life_fails(server: &dyn Btl) {
    let mut second = open(of_two(1));
    second.connect(Peer(0), server.address()).unwrap();
    let (peer, error) = failure(&mut second);
    assert!(peer == Peer(0) && error.to_string().contains("an earlier endpoint"), "{error}");
    assert_eq!(second.send(Peer(0), Kind(0), &[], b"lost"), Err(SendError::NotConnected));
    close(&mut second);
}

#[test]
fn a_second_life_is_turned_down_whatever_became_of_the_first() {
    for fate in [Fate::Closed, Fate::Killed, Fate::CutOff, Fate::Alive] {
        testkit::processes(2, |me| {
            let mut btl = open(of_two(me.rank()));
            let addresses = me.all_gather(btl.address());
            if me.rank() == 1 {
                btl.connect(Peer(0), &addresses[0]).unwrap();
                connected(&mut btl);
                send(&mut btl, 0, 1, 100);
                me.barrier();
                match fate {
                    Fate::Closed => return close(&mut btl),
                    Fate::Killed => me.die(),
                    Fate::CutOff | Fate::Alive => me.barrier(),
                }
                me.barrier();
                if fate == Fate::Alive {
                    send(&mut btl, 0, 2, 100);
                }
                return close(&mut btl);
            }

            connected(&mut btl);
            receive(&mut btl, 1, 100);
            me.barrier();
            // The first endpoint is now as `fate` says, but no event has reported that.
            me.barrier();
            if fate == Fate::CutOff {
                btl.disconnect(Peer(1));
            }
            assert_second_life_fails(&btl);
            me.barrier();
            if fate == Fate::Alive {
                receive(&mut btl, 2, 100);
            }
            match fate {
                Fate::Killed => drop(failure(&mut btl)),
                Fate::CutOff => {}
                _ => next(&mut btl, |it| assert!(matches!(it, Event::Closed { .. }), "{it:?}")),
            }
            assert_second_life_fails(&btl);
            assert!(btl.poll().is_none());
        });
    }
}
