//! When a peer dies, its operations end with an error and the others go on.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pml::{Any, Deadline, Error, Rank, Tag};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, counter, on_every_stack, other};

const LONG: usize = 1 << 20;

#[track_caller]
fn assert_lost(error: &Error, rank: Rank, family: &str) {
    assert!(
        matches!(error, Error::PeerFailed { transport, .. } if *transport == family),
        "{error}"
    );
    assert!(error.to_string().starts_with(&format!("lost {rank} over {family}: ")), "{error}");
}

on_every_stack!(
    a_peer_killed_mid_transfer_fails_its_operations_and_no_others,
    a_receive_from_a_dead_peer_never_contacted_fails,
    a_wildcard_receive_hears_of_each_death_once,
    a_wildcard_receive_ends_when_all_peers_died_unheard,
    a_barrier_with_a_dead_rank_fails_on_every_other,
    a_rank_that_panics_looks_failed_and_one_that_returns_looks_closed
);

fn a_peer_killed_mid_transfer_fails_its_operations_and_no_others(stack: Stack) {
    for way in ["auto", "put", "copy"] {
        stack.with("rendezvous", way).start(3, |worker, me| {
            let (victim, tag) = (Rank(2), Tag(0));
            if worker.rank() == victim {
                for rank in [Rank(0), Rank(1)] {
                    worker.send((rank, Tag(1)), "last words")?;
                    std::mem::forget(worker.isend((rank, tag), vec![1_u8; LONG]));
                    worker.probe((rank, tag), Deadline::Never)?;
                }
                worker.barrier()?;
                me.die();
            }
            let send = worker.isend((victim, tag), pattern(1, LONG));
            let unmatched = worker.irecv((victim, Tag(9)), vec![3_u8]);
            let bystander = worker.irecv((other(&worker), tag), vec![0; LONG]);
            // What a killed process has sent may be lost, so it lives until this has arrived.
            worker.probe((victim, tag), Deadline::Never)?;
            // Whether the victim's part in it got out before it died does not matter.
            let _ = worker.barrier();
            me.barrier();
            let in_flight = worker.irecv((victim, tag), vec![0_u8; LONG]);

            assert_lost(&in_flight.wait().unwrap_err().error, victim, stack.family);
            let (send, unmatched) = (send.wait().unwrap_err(), unmatched.wait().unwrap_err());
            assert_lost(&send.error, victim, stack.family);
            assert_lost(&unmatched.error, victim, stack.family);
            assert_eq!((send.buffer.len(), unmatched.buffer), (LONG, vec![3]));
            assert_lost(&worker.send((victim, tag), "?").unwrap_err(), victim, stack.family);
            assert_eq!(worker.recv_vec::<u8>((victim, Tag(1)))?.1, b"last words");

            worker.send((other(&worker), tag), &pattern(2, LONG))?;
            assert_pattern(2, &bystander.wait()?.1);
            assert_eq!(counter(&worker, "pml_failed_peers"), 1);
            assert_lost(&worker.close().unwrap_err(), victim, stack.family);
            Ok(())
        });
    }
}

fn a_receive_from_a_dead_peer_never_contacted_fails(stack: Stack) {
    stack.start(2, |worker, me| {
        if worker.rank() == Rank(1) {
            me.die();
        }
        me.barrier();
        let error = worker.recv((Rank(1), Tag(0)), &mut [0_u8]).unwrap_err();
        assert_eq!(error.rank(), Some(Rank(1)));
        assert!(error.to_string().contains(stack.family), "{error}");
        worker.close()
    });
}

fn a_wildcard_receive_hears_of_each_death_once(stack: Stack) {
    stack.start(4, |worker, me| {
        let root = (Rank(0), Tag(0));
        if worker.rank() != Rank(0) {
            worker.send(root, "here")?;
            worker.recv(root, &mut [0_u8; 0])?;
            if worker.rank() != Rank(3) {
                me.die();
            }
            return worker.send(root, "alive").and(worker.close());
        }
        let hear = || worker.recv_vec::<u8>((Any, Any)).map(|(_, text)| text);
        (1..4).for_each(|_| assert_eq!(hear().unwrap(), b"here"));

        // A death ends every wildcard receive that is waiting.
        let waiting = [0, 1].map(|tag| worker.irecv((Any, Tag(tag)), vec![0_u8]));
        worker.send((Rank(1), Tag(0)), "")?;
        for receive in waiting {
            assert_lost(&receive.wait().unwrap_err().error, Rank(1), stack.family);
        }

        // With none waiting, it ends the next one.
        worker.send((Rank(2), Tag(0)), "")?;
        assert!(worker.probe((Rank(2), Any), Deadline::Never).is_err());
        assert_lost(&hear().unwrap_err(), Rank(2), stack.family);

        // Later ones wait for the survivors, for as long as there are any.
        worker.send((Rank(3), Tag(0)), "")?;
        assert_eq!(hear()?, b"alive");
        assert_eq!(hear(), Err(Error::NoPeers));
        Ok(())
    });
}

fn a_wildcard_receive_ends_when_all_peers_died_unheard(stack: Stack) {
    stack.start(3, |worker, me| {
        if worker.rank() != Rank(0) {
            me.die();
        }
        me.barrier();
        // A peer that was still dying when it was contacted is reported first.
        let mut errors = (0..3).map(|_| worker.recv_vec::<u8>((Any, Any)).unwrap_err());
        assert!(errors.any(|error| error == Error::NoPeers));
        Ok(())
    });
}

fn a_barrier_with_a_dead_rank_fails_on_every_other(stack: Stack) {
    stack.start(6, |worker, me| {
        worker.barrier()?;
        if worker.rank() == Rank(4) {
            worker.probe((Rank(0), Tag(0)), Deadline::Never)?;
            me.die();
        }
        // Only when every rank has left the first barrier.
        let leader = (Rank(0), Tag(0));
        if worker.rank() == Rank(0) {
            (0..4).try_for_each(|_| worker.recv((Any, Tag(0)), &mut [0_u8; 0]).map(drop))?;
            worker.send((Rank(4), Tag(0)), "")?;
        } else {
            worker.send(leader, "")?;
        }
        assert_eq!(worker.barrier().unwrap_err().rank(), Some(Rank(4)));
        Ok(())
    });
}

fn a_rank_that_panics_looks_failed_and_one_that_returns_looks_closed(stack: Stack) {
    stack.start(3, |worker, _| {
        let root = (Rank(0), Tag(0));
        if worker.rank() != Rank(0) {
            worker.send_recv(root, "", root, &mut [0_u8; 0])?;
            let _ = catch_unwind(AssertUnwindSafe(move || {
                let dropped_here = worker;
                assert_eq!(dropped_here.rank(), Rank(1));
            }));
            return Ok(());
        }
        let last_word = |rank| {
            worker.recv((rank, Tag(0)), &mut [0_u8; 0]).unwrap();
            worker.send((rank, Tag(0)), "").unwrap();
            worker.recv((rank, Tag(0)), &mut [0_u8; 0]).unwrap_err()
        };
        assert!(matches!(last_word(Rank(1)), Error::PeerClosed { rank: Rank(1), .. }));
        assert_lost(&last_word(Rank(2)), Rank(2), stack.family);
        Ok(())
    });
}

#[test]
fn after_the_last_peer_has_closed_own_messages_still_match_and_lost_sends_still_count() {
    Stack::new("sm").start(2, |worker, _| {
        worker.barrier()?;
        if worker.rank() == Rank(1) {
            return worker.close();
        }
        assert_eq!(worker.probe((Any, Any), Deadline::Never), Err(Error::NoPeers));
        worker.send((Rank(0), Tag(0)), "mine")?;
        assert_eq!(worker.recv_vec::<u8>((Any, Any))?.1, b"mine");

        drop(worker.isend((Rank(1), Tag(0)), "too late"));
        assert!(matches!(worker.close(), Err(Error::PeerClosed { rank: Rank(1), .. })));
        Ok(())
    });
}
