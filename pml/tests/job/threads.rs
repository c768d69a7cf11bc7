//! The shareable handle, futures, foreign event loops and several workers in a process.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pml::{Any, Deadline, Error, Rank, Sharing, Tag, Worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use testkit::{assert_pattern, pattern, processes};

use crate::stack::{Stack, counter, on_every_stack, other};

/// Long enough for a waiting peer to fall asleep. Nothing fails if it does not.
const NAP: Duration = Duration::from_millis(100);

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap()
}

on_every_stack!(
    threads_share_a_handle,
    threads_that_probe_and_receive_get_each_message_once,
    blocked_busy_and_rare_threads_all_get_their_turn,
    requests_are_futures_that_any_executor_can_spawn,
    an_idle_wait_sleeps_instead_of_polling,
    closing_a_handle_ends_other_threads_waits,
    a_foreign_event_loop_can_drive_a_worker,
    a_process_can_hold_several_workers
);

fn threads_share_a_handle(stack: Stack) {
    // Without any spinning, every wait goes through the hand-over between sleepers.
    for spin in ["2ms", "0"] {
        let rounds = stack.scaled(192) as u64;
        stack.with("spin", spin).start(2, |worker, _| {
            let (peer, handle) = (other(&worker), worker.into_handle()?);
            let converse = |tag: u32| {
                for round in 0..rounds {
                    let (len, with) = ([8, 9_000, 300_000][(round % 3) as usize], (peer, Tag(tag)));
                    let (seed, mut buffer) = (round << 8 | u64::from(tag), vec![0; len]);
                    handle.send_recv(with, &pattern(seed, len), with, &mut buffer).unwrap();
                    assert_pattern(seed, &buffer);
                }
            };
            thread::scope(|scope| (0..4).for_each(|tag| _ = scope.spawn(move || converse(tag))));
            handle.close()
        });
    }
}

fn threads_that_probe_and_receive_get_each_message_once(stack: Stack) {
    stack.start(2, |worker, _| {
        if worker.rank() == Rank(0) {
            (0..300).try_for_each(|len| worker.send((Rank(1), Tag(0)), &pattern(1, len)))?;
            return worker.close();
        }
        let handle = worker.into_handle()?;
        let take = || {
            let messages =
                std::iter::from_fn(|| handle.mprobe((Rank(0), Any), Deadline::Never).ok());
            messages.map(|it| it.irecv(vec![0_u8; 300]).wait().unwrap().0.len).collect::<Vec<_>>()
        };
        let mut lens =
            thread::scope(|scope| [(); 3].map(|()| scope.spawn(take)).map(|it| it.join().unwrap()))
                .concat();
        lens.sort_unstable();
        assert!(lens.into_iter().eq(0..300));
        Ok(())
    });
}

/// The busy threads stop only when the others have finished, so one that starves hangs the test.
fn blocked_busy_and_rare_threads_all_get_their_turn(stack: Stack) {
    stack.start(2, |worker, _| {
        let (peer, handle, done) = (other(&worker), worker.into_handle()?, AtomicBool::new(false));
        let swap = |tag, word: u64| {
            let (with, mut heard) = ((peer, Tag(tag)), [0_u64]);
            handle.send_recv(with, &[word], with, &mut heard).unwrap();
            heard[0]
        };
        let keep_busy = |tag| loop {
            let mine = done.load(Relaxed).into();
            if swap(tag, mine) & mine == 1 {
                break;
            }
        };
        thread::scope(|scope| {
            let blocked = scope.spawn(|| handle.recv_vec::<u8>((peer, Tag(0))).unwrap().1);
            [1, 2].into_iter().for_each(|tag| _ = scope.spawn(move || keep_busy(tag)));
            for round in 0..20 {
                thread::sleep(Duration::from_millis(round % 3));
                assert_eq!(swap(3, round), round);
            }
            handle.send((peer, Tag(0)), &pattern(1, 300_000)).unwrap();
            assert_pattern(1, &blocked.join().unwrap());
            done.store(true, Relaxed);
        });
        handle.close()
    });
}

fn requests_are_futures_that_any_executor_can_spawn(stack: Stack) {
    stack.start(2, |worker, _| {
        let (peer, handle, runtime) = (other(&worker), worker.into_handle()?, runtime());
        let len = |tag: u32| 1_usize << (2 * tag);
        let receives: Vec<_> = (0..10)
            .map(|tag| runtime.spawn(handle.irecv((peer, Tag(tag)), vec![0; len(tag)])))
            .collect();
        let send =
            |tag: u32| runtime.spawn(handle.isend((peer, Tag(tag)), pattern(tag.into(), len(tag))));
        let sends: Vec<_> = (0..10).rev().map(send).collect();
        runtime.block_on(async {
            for (tag, receive) in (0..).zip(receives) {
                assert_pattern(tag, &receive.await.unwrap().unwrap().1);
            }
            for send in sends {
                send.await.unwrap().unwrap();
            }
        });
        handle.close()
    });
}

/// Repeats `wait` until the worker has slept. One that kept waking would count thousands of sleeps.
fn assert_sleeps<M: Sharing>(worker: &Worker<M>, wait: impl Fn()) {
    let before = counter(worker, "pml_sleeps");
    let mut counts = std::iter::repeat_with(wait).map(|()| counter(worker, "pml_sleeps") - before);
    let sleeps = counts.find(|&sleeps| sleeps > 0);
    assert!(sleeps < Some(500), "{sleeps:?}");
}

fn an_idle_wait_sleeps_instead_of_polling(stack: Stack) {
    stack.start(2, |worker, me| {
        let peer = (other(&worker), Tag(0));
        worker.barrier()?;
        if worker.rank() == Rank(0) {
            me.barrier();
            return worker.send(peer, "wake").and(worker.close());
        }
        assert_sleeps(&worker, || assert_eq!(worker.probe(peer, NAP), Err(Error::TimedOut)));

        let (handle, runtime) = (worker.into_handle()?, runtime());
        let future = runtime.spawn(handle.irecv(peer, vec![0_u8; 4]));
        assert_sleeps(&handle, || thread::sleep(NAP));
        me.barrier();
        assert_eq!(runtime.block_on(future).unwrap()?.1, b"wake");
        Ok(())
    });
}

fn closing_a_handle_ends_other_threads_waits(stack: Stack) {
    stack.start(2, |worker, me| {
        let (peer, handle, runtime) = ((other(&worker), Tag(0)), worker.into_handle()?, runtime());
        handle.barrier()?;
        let own = (handle.rank(), Tag(0));
        let (clone, future) = (handle.clone(), runtime.spawn(handle.irecv(own, vec![0_u8])));
        let blocked =
            thread::spawn(move || [clone.recv(own, &mut [0_u8]).map(drop), clone.send(peer, "")]);
        thread::sleep(NAP);
        handle.close()?;
        assert_eq!(blocked.join().unwrap(), [Err(Error::Closed), Err(Error::Closed)]);
        assert_eq!(runtime.block_on(future).unwrap().unwrap_err().error, Error::Closed);
        me.barrier();
        Ok(())
    });
}

fn a_foreign_event_loop_can_drive_a_worker(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        if worker.rank() == Rank(0) {
            thread::sleep(NAP);
        }
        let (receive, send) =
            (worker.irecv(peer, vec![0; 1 << 20]), worker.isend(peer, pattern(1, 1 << 20)));
        while receive.outcome().is_none() || send.outcome().is_none() {
            let timeout = match worker.arm() {
                Deadline::Now => continue,
                Deadline::At(time) => {
                    Timespec::try_from(time.saturating_duration_since(std::time::Instant::now()))
                        .ok()
                }
                Deadline::Never => None,
            };
            poll(
                &mut [PollFd::from_borrowed_fd(worker.descriptor()?, PollFlags::IN)],
                timeout.as_ref(),
            )
            .unwrap();
        }
        assert_pattern(1, &receive.wait()?.1);
        Ok(())
    });
}

fn a_process_can_hold_several_workers(stack: Stack) {
    processes(2, |me| {
        let opened = [0, 1].map(|at| stack.builder().open(Rank(2 * me.rank() + at), 4).unwrap());
        let [even, odd] = opened.each_ref().map(|it| me.all_gather(it.address()));
        let addresses: Vec<_> = even.into_iter().zip(odd).flat_map(<[_; 2]>::from).collect();
        let exchange = |worker: Worker| {
            let me = worker.rank().0;
            let sends: Vec<_> = (0..4)
                .map(|to| worker.isend((Rank(to), Tag(0)), pattern(me.into(), 300_000)))
                .collect();
            (0..4).for_each(|from| {
                assert_pattern(from.into(), &worker.recv_vec((Rank(from), Tag(0))).unwrap().1)
            });
            sends.into_iter().for_each(|send| _ = send.wait().unwrap());
            worker.close().unwrap();
        };
        thread::scope(|scope| {
            for worker in opened.map(|it| it.connect(addresses.clone()).unwrap()) {
                scope.spawn(move || exchange(worker));
            }
        });
    });
}

#[test]
fn the_background_thread_takes_none_of_the_programs_signals() {
    Stack::new("sm").start(1, |worker, _| {
        let handle = worker.into_handle()?;
        let _receive = handle.irecv((Any, Any), vec![0_u8]);
        // A thread names itself once it runs.
        let status = loop {
            let tasks = std::fs::read_dir("/proc/self/task").unwrap();
            let read =
                |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("status"));
            let mut statuses = tasks.flatten().flat_map(read);
            if let Some(status) = statuses.find(|status| status.contains("tagwire-handle")) {
                break status;
            }
        };
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        let blocked = u64::from_str_radix(blocked.trim(), 16).unwrap();
        assert!(
            [libc::SIGINT, libc::SIGALRM].iter().all(|signal| blocked >> (signal - 1) & 1 == 1)
        );
        Ok(())
    });
}

#[test]
fn a_future_that_waits_lets_other_tasks_run_and_soon_stops_being_polled() {
    Stack::new("sm").start(1, |worker, _| {
        let (handle, me) = (worker.into_handle()?, (Rank(0), Tag(0)));
        let (mut receive, mut polls) = (handle.irecv(me, vec![0_u8; 4]), 0);
        let counted = std::future::poll_fn(|context| {
            polls += 1;
            std::pin::Pin::new(&mut receive).poll(context)
        });
        let one_thread = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let sender = handle.clone();
        one_thread.spawn(async move {
            tokio::task::spawn_blocking(|| thread::sleep(2 * NAP)).await.unwrap();
            sender.isend(me, "late").await
        });
        assert_eq!(one_thread.block_on(counted)?.1, b"late");
        // No poll is quicker than 10 ns, and a future asks for more of them for 50 µs.
        assert!(polls < 5_000, "{polls}");
        Ok(())
    });
}

#[test]
fn a_request_that_has_been_awaited_cannot_touch_the_next_one() {
    Stack::new("sm").start(1, |worker, _| {
        let (handle, me) = (worker.into_handle()?, (Rank(0), Tag(0)));
        let mut first = handle.irecv(me, vec![0_u8; 5]);
        handle.send(me, "first")?;
        runtime().block_on(&mut first)?;

        let second = handle.irecv(me, vec![0_u8; 6]);
        handle.send(me, "second")?;
        assert!(second.wait_until(Deadline::Never).is_ok() && first.outcome().is_none());
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| first.wait())).is_err());
        assert_eq!(second.wait()?.1, b"second");
        Ok(())
    });
}

#[test]
fn a_probe_learns_of_a_dead_stranger_while_another_thread_sleeps() {
    Stack::new("sm").start(2, |worker, me| {
        if worker.rank() == Rank(1) {
            me.die();
        }
        me.barrier();
        let (handle, own) = (worker.into_handle()?, (Rank(0), Tag(0)));
        thread::scope(|scope| {
            scope.spawn(|| handle.recv(own, &mut [0_u8; 0]).unwrap());
            thread::sleep(NAP);
            let error = handle.probe((Rank(1), Any), Deadline::Never).unwrap_err();
            assert_eq!(error.rank(), Some(Rank(1)));
            handle.send(own, "")
        })
    });
}

#[test]
fn handles_that_close_while_holding_each_others_offers_do_not_wait_for_ever() {
    Stack::new("sm").start(2, |worker, _| {
        let (peer, handle) = ((other(&worker), Tag(0)), worker.into_handle()?);
        let send = handle.isend(peer, vec![0_u8; 1 << 20]);
        let message = handle.mprobe(peer, Deadline::Never)?;
        handle.barrier()?;
        handle.close()?;
        assert!(matches!(send.wait().unwrap_err().error, Error::PeerClosed { .. }));
        assert_eq!(message.recv(&mut [0_u8]), Err(Error::Closed));
        Ok(())
    });
}

#[test]
fn waits_that_end_at_once_do_not_keep_another_thread_from_making_progress() {
    Stack::new("sm").start(1, |worker, _| {
        let (handle, [awaited, there]) = (worker.into_handle()?, [0, 1].map(|t| (Rank(0), Tag(t))));
        handle.send(there, "")?;
        handle.probe(there, Deadline::Never)?;
        // A starved thread gets its chance now and then, but not this often within the watchdog's time.
        for _ in 0..300 {
            thread::scope(|scope| {
                let waiter = scope.spawn(|| handle.recv(awaited, &mut [0_u8; 0]).unwrap());
                let probe = || _ = handle.probe(there, Deadline::Now).unwrap();
                let began = std::time::Instant::now();
                while began.elapsed() < Duration::from_millis(2) {
                    probe();
                }
                handle.send(awaited, "").unwrap();
                while !waiter.is_finished() {
                    probe();
                }
            });
        }
        Ok(())
    });
}
