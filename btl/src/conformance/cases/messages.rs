//! What a message carries, and what an endpoint says about itself.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::conformance::Case;
use crate::conformance::rank::{PLAIN, pattern};
use crate::{Class, Kind, Limits, Peer, SendError};

/// Every length that all connections carry, then those around each power of two, those at the
/// limit, and some others.
fn lengths(max: usize) -> BTreeSet<usize> {
    let powers = (0..=max.ilog2()).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    let mut rng = fastrand::Rng::with_seed(1);
    let others = std::iter::repeat_with(|| rng.usize(..=max)).take(32);
    let all = (0..=Limits::MIN_MESSAGE).chain(powers).chain(max - 16..=max).chain(others);
    all.filter(|&len| len <= max).collect()
}

pub fn messages_of_any_length_arrive_intact() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        let mine = rank.max_message(peer);
        for len in lengths(mine) {
            rank.send(peer, len);
        }
        // The two directions need not have the same limit.
        let theirs = rank.gather(&mine.to_ne_bytes(), Default::default()).remove(peer as usize);
        for len in lengths(usize::from_ne_bytes(theirs.try_into().expect("a length"))) {
            rank.receive(peer, len);
        }
    })
}

pub fn head_and_body_and_fill_make_the_same_message() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        for len in [0, 1, 9, 64, 65, 1000] {
            let message = pattern(len as u64, len);
            let cuts = [0, len.min(1), len / 2, len];
            for (head, body) in cuts.map(|cut| message.split_at(cut)) {
                assert_eq!(
                    rank.retry_while_busy(|btl| btl.send(Peer(peer), PLAIN, head, body)),
                    Ok(())
                );
            }
            let mut runs = 0;
            let mut fill = |room: &mut [u8]| {
                runs += 1;
                room.copy_from_slice(&message);
            };
            assert_eq!(
                rank.retry_while_busy(|btl| btl.send_with(Peer(peer), PLAIN, len, &mut fill)),
                Ok(())
            );
            assert_eq!(runs, 1, "how often a fill of {len} bytes ran");
            for _ in 0..=cuts.len() {
                assert_eq!(rank.next_message(peer), (PLAIN, message.clone()));
            }
        }
    })
}

pub fn a_message_that_is_too_long_is_refused_without_harm() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        let max = rank.max_message(peer);
        let long = vec![0; max + 1];
        for (head, body) in [0, 1, max, max + 1].map(|cut| long.split_at(cut)) {
            let refusal = rank.retry_while_busy(|btl| btl.send(Peer(peer), PLAIN, head, body));
            assert_eq!(refusal, Err(SendError::TooLong));
        }
        // The large ones wrap to something small if a header is added or the top bits are lost.
        for len in [max + 1, usize::MAX / 2 + 9, usize::MAX] {
            let mut fill = |_: &mut [u8]| panic!("a refused fill ran");
            let refusal =
                rank.retry_while_busy(|btl| btl.send_with(Peer(peer), PLAIN, len, &mut fill));
            assert_eq!(refusal, Err(SendError::TooLong));
        }
        rank.exchange_messages(peer);
    })
}

pub fn every_kind_arrives_as_it_was_sent() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        let all =
            || (0..=u8::MAX).flat_map(|kind| [(Kind(kind), vec![]), (Kind(kind), vec![!kind])]);
        for (kind, message) in all() {
            assert_eq!(
                rank.retry_while_busy(|btl| btl.send(Peer(peer), kind, &message, &[])),
                Ok(())
            );
        }
        all().for_each(|sent| assert_eq!(rank.next_message(peer), sent));
    })
}

pub fn messages_keep_their_order() -> Case {
    Case::new(2, |rank| {
        const COUNT: usize = 2000;
        rank.star();
        if rank.me == 0 {
            return (0..COUNT).for_each(|_| _ = rank.receive_any(1));
        }
        // Small ones follow large ones, which a transport may send in some other way.
        let (mut rng, max) = (fastrand::Rng::with_seed(2), rank.max_message(0));
        for _ in 0..COUNT {
            let len = if rng.u8(..50) == 0 { rng.usize(8..=max) } else { rng.usize(8..200) };
            rank.send(0, len);
            match rng.u8(..20) {
                0 => rank.btl().flush(),
                1 => _ = rank.step(),
                _ => {}
            }
        }
    })
}

pub fn a_fill_that_panics_sends_nothing() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        // More often than a window has slots, in case each panic leaks one.
        for len in [8, 1000, rank.max_message(peer)].repeat(50) {
            let mut ran = false;
            let mut fill = |room: &mut [u8]| {
                room.fill(0xff);
                ran = true;
                resume_unwind(Box::new(()))
            };
            let outcome = rank.retry_while_busy(|btl| {
                let send = AssertUnwindSafe(|| btl.send_with(Peer(peer), Kind(0), len, &mut fill));
                catch_unwind(send).map_or(Ok(()), |sent| Err(sent.expect_err("a panic was hidden")))
            });
            assert_eq!((outcome, ran), (Ok(()), true));
            rank.exchange_messages(peer);
        }
    })
}

pub fn messages_arrive_while_their_sender_makes_no_call() -> Case {
    Case::new(2, |rank| {
        rank.star();
        // A lone message, then some that may be held back for batching, then one that may need
        // cutting up.
        for (count, longest) in [(1, false), (5, false), (1, true)] {
            if rank.me == 1 {
                let len = if longest { rank.max_message(0) } else { 8 };
                (0..count).for_each(|_| rank.send(0, len));
            } else {
                (0..count).for_each(|_| _ = rank.receive_any(1));
            }
            rank.silent_barrier();
        }
    })
}

pub fn names_and_counters_are_stable() -> Case {
    Case::new(2, |rank| {
        let btl = rank.btl();
        let names = (btl.family(), btl.device(), btl.address().to_vec());
        let before = btl.counters();
        assert!(!names.0.is_empty() && !names.1.is_empty(), "a name is empty");
        let distinct: BTreeSet<_> = before.iter().map(|reading| reading.name).collect();
        assert_eq!(distinct.len(), before.len(), "two counters have one name");
        for reading in &before {
            let snake = reading.name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            assert!(snake && !reading.name.is_empty(), "{reading:?} is not named in snake_case");
            assert!(!reading.description.is_empty(), "{reading:?} has no description");
        }

        rank.star();
        let mut last = before;
        for _ in 0..10 {
            rank.exchange_messages(rank.other());
            let now = rank.btl().counters();
            assert_eq!(now.len(), last.len(), "the number of counters");
            for (old, new) in last.iter().zip(&now) {
                assert_eq!((old.name, old.class), (new.name, new.class));
                assert!(old.class == Class::State || old.value <= new.value, "{new:?} fell");
            }
            last = now;
        }
        let btl = rank.btl();
        assert_eq!((btl.family(), btl.device(), btl.address().to_vec()), names);
        let mut dump = String::new();
        btl.dump(&mut dump).expect("a string takes everything");
        assert!(dump.is_empty() || dump.ends_with('\n'), "a dump ends in mid-line");
    })
}
