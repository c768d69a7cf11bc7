//! Tokens, and the runs of short messages behind the fast path.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use pml::{Any, Deadline, Error, Rank, Raw, Sharing, Tag, Token, Worker};

use crate::stack::{Stack, other};

fn raw<T>(data: &mut T, len: usize) -> Raw {
    // SAFETY: each test ends its operations before it looks at their data, or drops that.
    unsafe { Raw::host(std::ptr::from_mut(data).cast(), len) }
}

fn cookie(number: u32) -> NonZeroUsize {
    NonZeroUsize::new(number as usize).unwrap()
}

fn cookies(worker: &Worker<impl Sharing>) -> Vec<usize> {
    worker.cookies::<BTreeSet<_>>().unwrap().into_iter().map(NonZeroUsize::get).collect()
}

#[test]
fn a_token_ends_once_whether_its_message_comes_early_late_or_not_at_all() {
    Stack::new("sm").run(2, |worker, _| receives(worker));
}

#[test]
fn so_does_a_token_of_a_handle() {
    Stack::new("sm").start(2, |worker, _| receives(&worker.into_handle()?));
}

fn receives(worker: &Worker<impl Sharing>) -> pml::Result<()> {
    let peer = other(worker);
    let (mut early, mut late, mut small, mut never) = (0_u64, 0_u64, 0_u64, 0_u64);
    worker.send((peer, Tag(1)), &[11_u64])?;
    worker.probe((peer, Tag(1)), Deadline::Never)?;
    let post = |tag, buffer| worker.start_recv((peer, Tag(tag)), buffer, cookie(10 * tag));
    let tokens = [
        post(1, raw(&mut early, 8))?,
        post(2, raw(&mut late, 8))?,
        post(3, raw(&mut small, 4))?,
        post(4, raw(&mut never, 8))?,
    ];
    assert!(tokens.iter().all(|&token| Token::from_bits(token.to_bits()) == Some(token)));
    assert!(tokens.iter().all(|token| token.to_bits() > 1 << 32));
    assert_eq!(cookies(worker), [10, 20, 30, 40]);
    assert_eq!(tokens.map(|token| worker.is_done(token)), [true, false, false, false]);
    assert_eq!(worker.wait_for(tokens[1], Deadline::Now), Err(Error::TimedOut));

    // SAFETY: the tokens are this worker's, and each is resumed once.
    unsafe {
        let report = |status: pml::Status, cookie: NonZeroUsize| (status.tag.0, cookie.get());
        assert_eq!(worker.try_finish(tokens[1], report), None);
        worker.barrier()?;
        worker.send((peer, Tag(2)), &[22_u64])?;
        worker.send((peer, Tag(3)), &[33_u64])?;
        let finished = [0, 1, 2].map(|at| worker.finish(tokens[at], report));
        assert_eq!(finished, [Some((1, 10)), Some((2, 20)), None]);
        assert_eq!(cookies(worker), [30, 40]);
        let truncated = worker.resume(tokens[2]).unwrap().0.wait().unwrap_err().error;
        assert!(matches!(truncated, Error::Truncated { capacity: 4, .. }), "{truncated}");
        let (request, _) = worker.take_over(tokens[3]).unwrap();
        assert!(tokens.iter().all(|&token| worker.resume(token).is_none()));
        assert!(cookies(worker).is_empty());
        assert!(request.cancel());
        assert_eq!(tokens.map(|token| worker.finish(token, report)), [None; 4]);
    }
    assert_eq!((early, late, never), (11, 22, 0));
    worker.barrier()
}

#[test]
fn only_a_send_that_is_not_over_has_a_token() {
    Stack::new("sm").run(2, |worker, _| {
        let (peer, mut short, mut long) = ((other(worker), Tag(0)), 5_u64, vec![6_u8; 1 << 20]);
        worker.barrier()?;
        assert_eq!(worker.start_send(peer, raw(&mut short, 8), cookie(1))?, None);
        // SAFETY: the vector outlives the send.
        let data = unsafe { Raw::host(long.as_mut_ptr(), long.len()) };
        let token = worker.start_send(peer, data, cookie(2))?.unwrap();
        let refused = worker.start_send((Rank(9), Tag(0)), raw(&mut short, 8), cookie(3))?.unwrap();
        assert_eq!((cookies(worker), worker.is_done(token)), (vec![2, 3], false));
        worker.barrier()?;
        assert_eq!(worker.recv_vec::<u64>(peer)?.1, [5]);
        assert!(worker.recv_vec::<u8>(peer)?.1 == long);
        // SAFETY: the tokens are this worker's, and each ends once.
        unsafe {
            assert_eq!(
                worker.finish(token, |status, it| (status.len, it.get())),
                Some((1 << 20, 2))
            );
            assert_eq!(worker.finish(refused, |_, _| ()), None);
            assert!(worker.resume(refused).unwrap().0.wait().is_err());
        }
        assert!(cookies(worker).is_empty());
        Ok(())
    });
}

#[test]
fn a_run_of_short_messages_stops_at_each_that_needs_more_than_a_copy() {
    Stack::new("sm").run(2, |worker, _| {
        // Each message's tag and length, and the capacity of its receive. Two swap places.
        let odd = [(0, 17, 17), (0, 8, 4), (2, 8, 8), (1, 8, 8), (0, 0, 8), (0, 16, 16)];
        let plan: Vec<_> = odd.iter().flat_map(|&it| [(0, 8, 8), (0, 3, 8), it]).collect();
        let data = |at, len| testkit::pattern(at as u64, len);
        if worker.rank() == Rank(0) {
            worker.barrier()?;
            let send = |(at, &(tag, len, _))| worker.send((Rank(1), Tag(tag)), &data(at, len));
            return plan.iter().enumerate().try_for_each(send);
        }
        let mut order: Vec<_> = (0..plan.len()).collect();
        order.swap(8, 11);
        let post = |&at: &usize| worker.irecv((Any, Tag(plan[at].0)), vec![0_u8; plan[at].2]);
        let receives: Vec<_> = order.iter().map(post).collect();
        worker.barrier()?;
        for (receive, at) in receives.into_iter().zip(order) {
            let (tag, len, capacity) = plan[at];
            match receive.wait() {
                Ok((status, buffer)) => {
                    assert_eq!((status.rank, status.tag, status.len), (Rank(0), Tag(tag), len));
                    assert_eq!(buffer[..len], data(at, len));
                }
                Err(failed) => assert!(len > capacity, "{failed}"),
            }
        }
        Ok(())
    });
}
