//! Forgetting, dropping and panicking with requests in flight.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pml::{Deadline, Error, Rank, Tag};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, counter, on_every_stack, other};

const LONG: usize = 1 << 20;

on_every_stack!(
    a_dropped_send_goes_on_and_frees_its_buffer_afterwards,
    a_dropped_receive_is_unposted_and_a_forgotten_one_is_not,
    memory_reused_after_dropping_a_receive_in_flight_is_not_written,
    a_scope_waits_even_for_forgotten_requests,
    a_scope_that_panics_or_fails_takes_its_operations_back,
    two_ranks_that_close_with_unreceived_offers_both_say_so
);

fn a_dropped_send_goes_on_and_frees_its_buffer_afterwards(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        let data = Arc::new(pattern(1, LONG));
        drop(worker.isend(peer, Arc::clone(&data)));
        assert_eq!(Arc::strong_count(&data), 2);
        assert_pattern(1, &worker.recv_vec(peer)?.1);
        worker.barrier()?;
        assert_eq!(Arc::strong_count(&data), 1);
        Ok(())
    });
}

fn a_dropped_receive_is_unposted_and_a_forgotten_one_is_not(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        drop(worker.irecv(peer, vec![0_u8; 8]));
        std::mem::forget(worker.irecv(peer, vec![0_u8; LONG]));
        worker.barrier()?;
        std::mem::forget(worker.isend(peer, pattern(1, LONG)));
        worker.send(peer, "second")?;
        assert_eq!(worker.recv_vec::<u8>(peer)?.1, b"second");
        Ok(())
    });
}

fn memory_reused_after_dropping_a_receive_in_flight_is_not_written(stack: Stack) {
    for way in ["auto", "put", "copy"] {
        stack.with("rendezvous", way).run(2, |worker, _| {
            let peer = (other(worker), Tag(0));
            for _ in 0..4 {
                if worker.rank() == Rank(0) {
                    worker.send(peer, &pattern(1, LONG))?;
                    worker.barrier()?;
                    continue;
                }
                worker.probe(peer, Deadline::Never)?;
                drop(worker.irecv(peer, vec![1_u8; LONG]));
                // The allocator would give that very block out again, had it been freed.
                let reused = std::hint::black_box(vec![7_u8; LONG]);
                assert_pattern(1, &worker.recv_vec(peer)?.1);
                worker.barrier()?;
                assert!(reused.iter().all(|&byte| byte == 7));
            }
            Ok(())
        });
    }
}

fn a_scope_waits_even_for_forgotten_requests(stack: Stack) {
    stack.run(2, |worker, _| {
        let (peer, data, mut buffer) = ((other(worker), Tag(0)), pattern(1, LONG), vec![0; LONG]);
        let mut short = [0_u8; 1];
        let outcome = worker.scope(|scope| {
            std::mem::forget(scope.irecv(peer, &mut buffer));
            std::mem::forget(scope.isend(peer, &data));
            scope.irecv(peer, &mut short);
            scope.isend(peer, "too long");
            Ok(())
        });
        assert!(matches!(outcome, Err(Error::Truncated { capacity: 1, .. })));
        assert_pattern(1, &buffer);
        Ok(())
    });
}

fn a_scope_that_panics_or_fails_takes_its_operations_back(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        for panics in [true, false] {
            let (mut data, mut buffer) = (pattern(1, LONG), [0_u8; 5]);
            if worker.rank() == Rank(0) {
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    worker.scope::<()>(|scope| {
                        scope.irecv(peer, &mut buffer);
                        scope.isend(peer, &data);
                        worker.barrier()?;
                        assert!(!panics);
                        Err(Error::TimedOut)
                    })
                }));
                assert_eq!(outcome.ok(), (!panics).then_some(Err(Error::TimedOut)));
                data.fill(0);
            } else {
                assert_eq!(worker.probe(peer, Deadline::Never)?.len, LONG);
                worker.barrier()?;
            }
            worker.barrier()?;
            assert_eq!(counter(worker, "pml_posted"), 0);
            worker.send(peer, "after")?;
            assert_eq!(worker.recv_vec::<u8>(peer)?.1, b"after");
            assert_eq!(buffer, [0; 5]);
        }
        Ok(())
    });
}

fn two_ranks_that_close_with_unreceived_offers_both_say_so(stack: Stack) {
    stack.start(2, |worker, _| {
        let peer = other(&worker);
        drop(worker.isend((peer, Tag(0)), vec![0_u8; LONG]));
        worker.barrier()?;
        assert!(matches!(worker.close(), Err(Error::PeerClosed { rank, .. }) if rank == peer));
        Ok(())
    });
}
