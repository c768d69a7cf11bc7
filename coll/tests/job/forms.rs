//! Non-blocking, persistent and async collectives, and those of several threads.

use std::thread;

use coll::op::Sum;
use coll::{Cause, Group, InPlace, Persistent, all_reduce, barrier, broadcast};
use pml::{Deadline, Rank, Tag};
use testkit::{CountingAllocator, processes};

use crate::{join, on_world};

const LONG: usize = 300_000;

#[test]
fn many_are_under_way_and_each_rank_picks_its_own_form() {
    on_world(4, |world, me| {
        let mut requests = Vec::new();
        for number in 0..40 {
            let len = if number % 9 == 0 { LONG } else { 3 };
            let mut sum = all_reduce(InPlace, vec![number; len], Sum);
            if (number + me) % 13 == 0 {
                world.run(&mut sum)?;
                assert_eq!(sum.output, vec![4 * number; len]);
            } else {
                requests.push((number, world.start(sum)?));
            }
        }
        for (number, request) in requests.into_iter().rev() {
            assert!(request.wait()?.output.iter().all(|&it| it == 4 * number));
        }
        Ok(())
    });
}

/// Rank 0 cannot finish unless the others' collectives move while they wait for a message.
#[test]
fn one_moves_while_its_rank_waits_for_something_else_even_if_it_was_dropped() {
    on_world(4, |world, me| {
        let request = world.start(all_reduce(InPlace, vec![1_u32; LONG], Sum))?;
        if me == 0 {
            assert_eq!(request.wait()?.output, vec![4; LONG]);
            return (1..4).try_for_each(|rank| world.send((Rank(rank), Tag(0)), ""));
        }
        let kept = Some(request).filter(|_| me != 2);
        world.recv((Rank(0), Tag(0)), &mut [0_u8; 0])?;
        kept.into_iter().try_for_each(|it| Ok(it.wait().map(drop)?))
    });
}

#[test]
fn a_later_one_can_end_first_and_is_waited_for_beside_a_receive() {
    on_world(2, |world, me| {
        let worker = *world.holder();
        if me == 1 {
            world.recv((Rank(0), Tag(0)), &mut [0_u8; 0])?;
        }
        let (first, second) = (world.start(barrier())?, world.start(broadcast([me], Rank(0)))?);
        if me == 0 {
            let receive = worker.irecv((Rank(1), Tag(0)), vec![0_u8]);
            let all = [first.as_waitable(), &receive, second.as_waitable()];
            assert_eq!(worker.wait_any(&all, Deadline::Never), Ok(Some(2)));
            world.send((Rank(1), Tag(0)), "")?;
        }
        first.wait()?;
        assert_eq!(second.wait()?.output, [0]);
        Ok(())
    });
}

#[test]
fn starting_one_again_sees_its_new_buffers_and_allocates_nothing() {
    on_world(2, |world, _| {
        let mut sum = Some(Persistent::from(all_reduce(vec![0_u64; 4], vec![0; 4], Sum)));
        let mut allocations = Vec::new();
        for step in 0..20 {
            let len = if step < 10 { 4 } else { 9 };
            let mut next = sum.take().unwrap();
            (next.input, next.output) = (vec![step; len], vec![0; len]);
            let (done, usage) = CountingAllocator::measure(|| {
                world.barrier().unwrap();
                world.start(next).unwrap().wait().unwrap()
            });
            assert_eq!(done.output, vec![2 * step; len]);
            allocations.push(usage.allocations);
            sum = Some(done);
        }
        // The worker may grow a queue whenever a message first comes early.
        assert!(allocations.iter().filter(|&&it| it == 0).count() >= 10, "{allocations:?}");
        Ok(())
    });
}

#[test]
fn on_a_handle_one_moves_with_no_call_at_all() {
    processes(3, |me| {
        let mut world = Group::world(join(me).into_handle().unwrap()).unwrap();
        let request = world.start(all_reduce(InPlace, vec![1_u32; LONG], Sum)).unwrap();
        if me.rank() == 0 {
            request.wait_until(Deadline::Never).unwrap();
        }
        // This barrier does not use the worker.
        me.barrier();
        assert_eq!(request.wait().unwrap().output, vec![3; LONG]);
    });
}

#[test]
fn threads_and_tasks_each_use_a_group_of_their_own() {
    processes(3, |me| {
        let mut world = Group::world(join(me).into_handle().unwrap()).unwrap();
        let len = |step| if step % 25 == 0 { LONG } else { 2 };
        let threads = Vec::from_iter((0..3).map(|number| {
            let mut group = world.duplicate().unwrap();
            thread::spawn(move || {
                for step in 0..100 {
                    let mut sum = vec![step + number; len(step)];
                    group.all_reduce(InPlace, &mut sum, Sum).unwrap();
                    assert_eq!(sum, vec![3 * (step + number); len(step)]);
                    group = if step % 40 == 0 { group.duplicate().unwrap() } else { group };
                }
            })
        }));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let tasks = Vec::from_iter((3..6).map(|number| {
            let mut group = world.duplicate().unwrap();
            runtime.spawn(async move {
                for step in 0..100 {
                    let sum = all_reduce(InPlace, vec![step + number; len(step)], Sum);
                    let done = group.start(sum).unwrap().await.unwrap();
                    assert_eq!(done.output, vec![3 * (step + number); len(step)]);
                }
            })
        }));
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn closing_the_worker_ends_those_under_way_and_gives_their_buffers_back() {
    processes(2, |me| {
        let handle = join(me).into_handle().unwrap();
        let mut world = Group::world(handle.clone()).unwrap();
        if me.rank() == 0 {
            let start = |_| world.start(all_reduce(InPlace, vec![7_u8; 3], Sum)).unwrap();
            let requests = Vec::from_iter((0..6).map(start));
            handle.close().unwrap();
            for failed in requests.into_iter().map(|request| request.wait().unwrap_err()) {
                assert_eq!((failed.error.cause(), failed.error.rank()), (Cause::Closed, Rank(0)));
                assert_eq!(failed.collective.output, [7; 3]);
            }
        } else {
            assert!(world.recv((Rank(0), None), &mut [0_u8]).is_err());
        }
    });
}
