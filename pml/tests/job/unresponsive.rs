//! A peer that never receives, or makes no calls at all, holds nobody for ever.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use pml::{Any, Deadline, Dest, Error, Rank, Tag, Worker};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, on_every_stack, other, standard_error};

const LONG: usize = 1 << 20;

on_every_stack!(
    a_drop_gives_up_an_abandoned_send_and_delivers_the_completed_ones,
    a_drop_cuts_off_a_peer_that_has_no_room_for_an_abandoned_send,
    a_close_ends_at_its_deadline,
    disconnecting_a_peer_ends_a_retraction_and_spares_the_others,
    a_scope_that_unwinds_cuts_off_a_peer_that_does_not_answer
);

fn a_drop_gives_up_an_abandoned_send_and_delivers_the_completed_ones(stack: Stack) {
    stack.start(2, |worker, me| {
        let peer = |tag| (Rank(1 - me.rank()), Tag(tag));
        worker.barrier()?;
        if worker.rank() == Rank(0) {
            worker.attach_buffer(vec![0; LONG])?;
            drop(worker.isend(peer(0), pattern(0, LONG)));
            worker.send(Dest::from(peer(1)).buffered(), &pattern(1, LONG))?;
            worker.send(peer(2), &pattern(2, 100))?;
            let text = standard_error(|_| drop(worker));
            let names_it = text.contains("1048576 bytes with tag 0 that rank 1 had not received");
            assert!(names_it && text.lines().count() == 1, "{text}");
            return Ok(());
        }
        // This rank receives nothing until the other one has gone.
        assert!(matches!(worker.probe(peer(3), Deadline::Never), Err(Error::PeerClosed { .. })));
        worker.send((Rank(1), Tag(0)), "")?;
        while crate::stack::counter(&worker, "pml_connections") > 0 {
            let _ = worker.probe((Rank(1), Tag(9)), Duration::from_millis(10));
        }
        assert_eq!(worker.recv_vec::<u8>(peer(0)).unwrap_err().rank(), Some(Rank(0)));
        assert_pattern(1, &worker.recv_vec(peer(1))?.1);
        assert_pattern(2, &worker.recv_vec(peer(2))?.1);
        worker.close()
    });
}

fn a_drop_cuts_off_a_peer_that_has_no_room_for_an_abandoned_send(stack: Stack) {
    stack.start(2, |worker, me| {
        let peer = (other(&worker), Tag(0));
        worker.barrier()?;
        me.barrier();
        if worker.rank() == Rank(0) {
            let mut completed = 0_u64;
            while worker.isend(peer, pattern(completed, 2000)).wait_until(NAP).is_ok() {
                completed += 1;
            }
            assert_eq!(standard_error(|_| drop(worker)).lines().count(), 1);
            me.all_gather(&completed.to_ne_bytes());
            return Ok(());
        }
        let completed = u64::from_ne_bytes(me.all_gather(&[])[0][..].try_into().unwrap());
        let mut received = 0;
        let error = loop {
            match worker.recv_vec(peer) {
                Ok((_, bytes)) => assert_pattern(received, &bytes),
                Err(error) => break error,
            }
            received += 1;
        };
        assert!(received >= completed, "{received} of {completed}");
        assert_eq!(error.rank(), Some(Rank(0)));
        Ok(())
    });
}

#[test]
fn a_drop_that_must_wait_for_a_buffered_send_says_so() {
    Stack::new("sm").with("unexpected_limit", "64k").start(2, |worker, me| {
        let peer = (other(&worker), Tag(0));
        if worker.rank() == Rank(1) {
            me.barrier();
            assert_pattern(1, &worker.recv_vec(peer)?.1);
            return worker.close();
        }
        worker.attach_buffer(vec![0; LONG])?;
        worker.send(Dest::from(peer).buffered(), &pattern(1, LONG))?;
        let text = standard_error(|log| {
            let dropper = std::thread::spawn(move || drop(worker));
            while log.metadata().unwrap().len() == 0 {
                std::thread::sleep(NAP);
            }
            me.barrier();
            dropper.join().unwrap();
        });
        assert!(text.contains("must deliver a send of 1048576 bytes") && text.lines().count() == 1);
        Ok(())
    });
}

/// Long enough for a send that has room to leave. Nothing fails if it does not.
const NAP: Duration = Duration::from_millis(200);

/// Connects every pair of ranks.
fn meet_all(worker: &Worker) -> pml::Result<()> {
    (0..worker.size()).try_for_each(|rank| worker.send((Rank(rank), Tag(9)), ""))?;
    (0..worker.size())
        .try_for_each(|rank| worker.recv_vec::<u8>((Rank(rank), Tag(9))).map(drop))?;
    worker.barrier()
}

fn a_close_ends_at_its_deadline(stack: Stack) {
    stack.start(3, |worker, me| {
        meet_all(&worker)?;
        me.barrier();
        if worker.rank() == Rank(0) {
            drop(worker.isend((Rank(1), Tag(0)), pattern(0, LONG)));
            assert_eq!(worker.close_until(NAP), Err(Error::TimedOut));
            me.barrier();
            return Ok(());
        }
        me.barrier();
        assert_eq!(worker.recv_vec::<u8>((Rank(0), Any)).unwrap_err().rank(), Some(Rank(0)));
        Ok(())
    });
}

fn disconnecting_a_peer_ends_a_retraction_and_spares_the_others(stack: Stack) {
    stack.start(3, |worker, me| {
        meet_all(&worker)?;
        me.barrier();
        match worker.rank() {
            Rank(0) => {
                let send = worker.isend((Rank(1), Tag(0)), pattern(0, LONG));
                send.retract();
                assert_eq!(send.wait_until(NAP), Err(Error::TimedOut));
                worker.disconnect(Rank(1))?;
                let error = send.wait().unwrap_err().error;
                assert!(matches!(error, Error::PeerFailed { rank: Rank(1), .. }), "{error}");
                assert!(matches!(worker.disconnect(Rank(3)), Err(Error::InvalidRank { .. })));
                worker.send((Rank(2), Tag(0)), &pattern(2, LONG))?;
            }
            Rank(2) => assert_pattern(2, &worker.recv_vec((Rank(0), Tag(0)))?.1),
            _ => {}
        }
        me.barrier();
        if worker.rank() == Rank(1) {
            let error = worker.recv_vec::<u8>((Rank(0), Tag(1))).unwrap_err();
            assert!(matches!(error, Error::PeerFailed { rank: Rank(0), .. }), "{error}");
        }
        me.barrier();
        Ok(())
    });
}

fn a_scope_that_unwinds_cuts_off_a_peer_that_does_not_answer(stack: Stack) {
    stack.start(2, |worker, me| {
        let (peer, data) = ((other(&worker), Tag(0)), pattern(0, LONG));
        meet_all(&worker)?;
        me.barrier();
        if worker.rank() == Rank(0) {
            let unwind = || {
                worker.scope::<()>(|scope| {
                    scope.isend(peer, &data);
                    resume_unwind(Box::new(()))
                })
            };
            let text = standard_error(|_| _ = catch_unwind(AssertUnwindSafe(unwind)).unwrap_err());
            assert!(text.contains("had to disconnect rank 1"), "{text}");
        }
        me.barrier();
        Ok(())
    });
}
