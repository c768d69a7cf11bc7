//! A rank that leaves holds nobody up for ever, and knows whether its messages arrived.

use pml::{Any, Deadline, Error, Rank, Tag, Worker};
use rustix::process::{Pid, WaitOptions, waitpid};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, on_every_stack, other, standard_error};

const LONG: usize = 1 << 20;

on_every_stack!(
    nobody_waits_for_a_new_message_from_a_rank_that_is_closing,
    close_fails_if_a_message_went_to_a_rank_that_had_died_unnoticed,
    a_forked_child_that_drops_its_worker_leaves_the_parent_connected
);

fn nobody_waits_for_a_new_message_from_a_rank_that_is_closing(stack: Stack) {
    stack.start(3, |worker, me| {
        let closer = Rank(0);
        let is_closed = |error| matches!(error, Error::PeerClosed { rank: Rank(0), .. });
        match worker.rank() {
            Rank(0) => drop(worker.isend((Rank(1), Tag(0)), pattern(1, LONG))),
            Rank(1) => {
                // One that was waiting already, one that comes later, and a barrier.
                assert!(is_closed(worker.recv_vec::<u8>((closer, Tag(1))).unwrap_err()));
                assert!(is_closed(
                    worker.irecv((closer, Tag(1)), vec![0_u8]).wait().unwrap_err().error
                ));
                worker.send((Rank(2), Tag(0)), "")?;
                assert_eq!(worker.barrier().unwrap_err().rank(), Some(closer));
                assert_eq!(worker.probe((Any, Tag(1)), Deadline::Never), Err(Error::NoPeers));
                assert_pattern(1, &worker.recv_vec((closer, Tag(0)))?.1);
            }
            _ => {
                // This rank first connects when the close is under way.
                worker.recv((Rank(1), Tag(0)), &mut [0_u8; 0])?;
                assert!(is_closed(worker.recv((closer, Tag(0)), &mut [0_u8]).unwrap_err()));
                assert_eq!(worker.barrier().unwrap_err().rank(), Some(closer));
            }
        }
        worker.close()?;
        me.barrier();
        Ok(())
    });
}

fn close_fails_if_a_message_went_to_a_rank_that_had_died_unnoticed(stack: Stack) {
    stack.start(2, |worker, me| {
        let peer = (other(&worker), Tag(0));
        worker.send_recv(peer, "hello", peer, &mut [0_u8; 5])?;
        let pids = me.all_gather(&std::process::id().to_ne_bytes());
        if worker.rank() == Rank(1) {
            me.die();
        }
        // A dying process closes its descriptors one by one, and has none left once it is reaped
        // or a zombie.
        let stat = format!("/proc/{}/stat", u32::from_ne_bytes(pids[1][..].try_into().unwrap()));
        let is_zombie = |stat: &str| {
            let fields: Vec<_> = stat.rsplit(") ").next().unwrap().split(' ').collect();
            let (state, threads) = (fields[0], fields[17]);
            (state, threads) == ("Z", "1")
        };
        while std::fs::read_to_string(&stat).is_ok_and(|stat| !is_zombie(&stat)) {
            std::thread::yield_now();
        }
        let outcome = worker.send(peer, "the result").and_then(|()| worker.close());
        assert!(matches!(outcome, Err(Error::PeerFailed { rank: Rank(1), .. })), "{outcome:?}");
        Ok(())
    });
}

#[test]
fn a_wildcard_looks_beyond_a_closing_rank_for_one_that_may_send() {
    Stack::new("sm").start(3, |worker, me| {
        if worker.rank() == Rank(2) {
            return worker.close();
        }
        me.barrier();
        if worker.rank() == Rank(0) {
            drop(worker.isend((Rank(1), Tag(0)), pattern(1, LONG)));
            return worker.close();
        }
        worker.probe((Rank(0), Tag(0)), Deadline::Never)?;
        assert_eq!(worker.recv((Any, Tag(1)), &mut [0_u8]), Err(Error::NoPeers));
        worker.recv_vec::<u8>((Any, Tag(0))).map(drop)
    });
}

/// Gives a copy of `value` to `child` in a forked process. Returns the original and the child's status.
fn fork_with<T>(value: T, child: impl FnOnce(T)) -> (T, Option<i32>) {
    // SAFETY: the child needs no lock but the allocator's, which the C library looks after.
    let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) else {
        child(value);
        // SAFETY: it takes any status.
        unsafe { libc::_exit(0) }
    };
    (value, waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap().1.exit_status())
}

fn a_forked_child_that_drops_its_worker_leaves_the_parent_connected(stack: Stack) {
    stack.start(2, |worker, _| {
        worker.barrier()?;
        let (worker, status) = fork_with(worker, drop::<Worker>);
        assert_eq!(status, Some(0));
        worker.barrier()?;

        // A future that has had to wait leaves a thread behind, which the child lacks.
        let (peer, handle) = ((other(&worker), Tag(0)), worker.into_handle()?);
        let mut receive = handle.irecv(peer, vec![0_u8; 2]);
        let mut task = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(std::pin::Pin::new(&mut receive).poll(&mut task).is_pending());
        handle.barrier()?;
        handle.send(peer, "hi")?;
        receive.wait()?;
        let (handle, status) = fork_with(handle, drop);
        assert_eq!(status, Some(0));
        handle.barrier()?;
        handle.close()
    });
}

#[test]
fn without_a_launcher_an_abort_prints_its_message() {
    Stack::new("sm").start(1, |worker, _| {
        let mut status = None;
        let abort = |worker: &Worker| worker.abort(3, "no input");
        let text = standard_error(|_| status = fork_with(&worker, abort).1);
        assert_eq!(
            (status, &*text),
            (Some(3), "tagwire: rank 0 aborted with status 3: no input\n")
        );
        Ok(())
    });
}
