//! The calls that do the common case or nothing, and the runs of short messages behind them.

use pml::{Any, Deadline, Error, Rank, Raw, ReceiveToken, Tag, Worker};

use crate::stack::{Stack, other};

fn raw(word: &mut u64, len: usize) -> Raw {
    // SAFETY: each test ends its receives before it looks at their words, or drops them.
    unsafe { Raw::host(std::ptr::from_mut(word).cast(), len) }
}

/// Makes the connection, and room for `count` receives.
fn warm_up(worker: &Worker, count: usize) -> pml::Result<()> {
    worker.barrier()?;
    let post = |_| worker.irecv((Any, Tag(0)), Vec::<u8>::new());
    drop((0..count).map(post).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_token_ends_once_whether_its_message_comes_early_late_or_not_at_all() {
    Stack::new("sm").run(2, |worker, _| {
        let peer = other(worker);
        let (mut early, mut late, mut small, mut never) = (0, 0, 0, 0);
        assert!(!worker.try_send((peer, Tag(1)), &[0_u64]), "there is no connection yet");
        assert_eq!(worker.try_post((peer, Tag(1)), raw(&mut early, 8)), None);
        warm_up(worker, 8)?;

        assert!(worker.try_send((peer, Tag(1)), &[11_u64]));
        assert!(!worker.try_send((peer, Tag(1)), &[0_u64; 1000]));
        worker.probe((peer, Tag(1)), Deadline::Never)?;
        assert_eq!(worker.try_post((peer, Tag(1)), raw(&mut early, 4)), None, "it does not fit");
        let post = |tag, buffer| worker.try_post((peer, Tag(tag)), buffer).unwrap();
        let tokens = [
            post(1, raw(&mut early, 8)),
            post(2, raw(&mut late, 8)),
            post(3, raw(&mut small, 4)),
            post(4, raw(&mut never, 8)),
        ];
        assert!(
            tokens.iter().all(|&token| ReceiveToken::from_bits(token.to_bits()) == Some(token))
        );
        assert!(tokens.iter().all(|token| token.to_bits() > 1 << 32));

        // SAFETY: the tokens are this worker's, and each is resumed once.
        unsafe {
            assert_eq!(worker.try_finish(tokens[1]), None);
            worker.barrier()?;
            worker.send((peer, Tag(2)), &[22_u64])?;
            worker.send((peer, Tag(3)), &[33_u64])?;
            worker.barrier()?;
            let tag = |token| worker.try_finish(token).map(|status| status.tag.0);
            assert_eq!(tokens.map(tag), [Some(1), Some(2), None, None]);
            let truncated = worker.resume(tokens[2]).unwrap().wait().unwrap_err().error;
            assert!(matches!(truncated, Error::Truncated { capacity: 4, .. }), "{truncated}");
            let request = worker.take_over(tokens[3]).unwrap();
            assert_eq!(tokens.map(tag), [None; 4]);
            assert!(tokens.iter().all(|&token| worker.resume(token).is_none()));
            assert!(request.cancel());
        }
        assert_eq!((early, late, never), (11, 22, 0));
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
