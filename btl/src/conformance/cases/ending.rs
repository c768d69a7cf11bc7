//! Closing, dying and being cut off.

use std::time::Duration;

use crate::conformance::Case;
use crate::conformance::rank::{A_WHILE, PLAIN, PeerLog, Rank, State};
use crate::{Peer, SendError};

pub fn close_delivers_all_that_was_accepted() -> Case {
    Case::new(3, |rank| {
        const COUNT: usize = 200;
        rank.star();
        if rank.me == 0 {
            for peer in [1, 2] {
                let max = rank.max_message(peer);
                (0..COUNT)
                    .for_each(|index| rank.send(peer, if index % 50 == 48 { max } else { 64 }));
            }
            return rank.leave();
        }
        (0..COUNT).for_each(|_| _ = rank.receive_any(0));
        rank.expect_end(0, State::Closed);
        // This waits for rank 0's exit, so its close cannot be waiting for ours.
        rank.barrier();
        // The end is final: neither the exit nor another attempt brings an event.
        rank.dial(0);
        rank.poll_a_while();
    })
}

pub fn a_full_window_survives_its_senders_exit() -> Case {
    Case::new(2, |rank| {
        rank.star();
        rank.silent_barrier();
        if rank.me == 1 {
            rank.saturate(0);
            let sent = rank.log(0).sent;
            rank.silent_gather(&sent.to_ne_bytes());
            return rank.leave();
        }
        let sent = rank.silent_gather(&[]).remove(1);
        // Nothing is read before rank 1 has gone, unless its close needs that.
        rank.gather(&[], A_WHILE);
        for _ in 0..u64::from_ne_bytes(sent.try_into().expect("a count")) {
            rank.receive_any(1);
        }
        rank.expect_end(1, State::Closed);
    })
}

pub fn nothing_is_sent_once_close_is_called() -> Case {
    Case::new(2, |rank| {
        rank.star();
        if rank.me == 0 {
            return rank.expect_end(1, State::Closed);
        }
        let _ = rank.btl().close();
        assert_eq!(rank.btl().send(Peer(0), PLAIN, &[], &[1]), Err(SendError::NotConnected));
        rank.until("close to be ready", |rank| rank.btl().close().is_ready());
        assert!(rank.btl().close().is_ready(), "a close that was ready is pending again");
        rank.drop_endpoint();
    })
}

pub fn both_sides_can_close_with_full_windows() -> Case {
    Case::new(2, |rank| {
        rank.star();
        rank.silent_barrier();
        let peer = rank.other();
        (0..10_000).try_for_each(|_| rank.try_send(peer, 1000)).ok();
        rank.silent_barrier();
        rank.leave();
    })
}

pub fn close_ends_when_a_peer_that_read_nothing_dies() -> Case {
    Case::new(2, |rank| {
        rank.star();
        rank.silent_barrier();
        if rank.me == 0 {
            rank.saturate(1);
            let _ = rank.btl().close();
            rank.silent_barrier();
            rank.leave();
        } else {
            rank.silent_barrier();
            rank.die();
        }
    })
}

/// Rank 2 goes by `end` while rank 0 sleeps on a full window to it, and rank 1 carries on.
fn lose_one_peer(rank: &mut Rank<'_>, end: fn(&mut Rank<'_>)) {
    rank.star();
    if rank.me == 2 {
        (0..5).for_each(|_| rank.send(0, 100));
        rank.btl().flush();
    }
    rank.barrier();
    rank.silent_barrier();
    let armed = (rank.me == 0).then(|| rank.saturate(2));
    rank.silent_barrier();
    if let Some(armed) = armed {
        rank.sleep(armed, "a wake-up for a death");
        rank.expect_end(2, State::Failed);
        // Messages may be lost with their sender, but only the last ones.
        while !rank.log(2).inbox.is_empty() {
            rank.receive(2, 100);
        }
        rank.dial(2);
        rank.poll_a_while();
    } else if rank.me == 2 {
        return end(rank);
    }
    rank.exchange_messages(rank.other());
}

pub fn a_killed_peer_fails_and_no_other() -> Case {
    Case::new(3, |rank| lose_one_peer(rank, |rank| rank.die()))
}

pub fn a_dropped_peer_fails_and_no_other() -> Case {
    Case::new(3, |rank| {
        lose_one_peer(rank, |rank| {
            rank.drop_endpoint();
            // The process lives on until the others have finished.
            rank.silent_barrier();
        });
    })
}

pub fn the_death_of_an_idle_peer_is_noticed() -> Case {
    Case::new(3, |rank| {
        // One peer has connected to us, and we to the other.
        match rank.me {
            0 => rank.dial(1),
            2 => rank.dial(0),
            _ => {}
        }
        let peers: &[u32] = if rank.me == 0 { &[1, 2] } else { &[0] };
        peers.iter().for_each(|&peer| rank.expect_connected(peer));
        rank.poll_a_while();
        rank.barrier();
        if rank.me != 0 {
            return rank.die();
        }
        peers.iter().for_each(|&peer| rank.expect_end(peer, State::Failed));
    })
}

pub fn disconnect_silences_one_peer_and_fails_it() -> Case {
    Case::new(3, |rank| {
        rank.star();
        rank.silent_barrier();
        if rank.me == 2 {
            // Still unread when it is cut off.
            rank.send(0, 8);
        }
        rank.silent_barrier();
        match rank.me {
            0 => {
                rank.disconnect(2);
                rank.disconnect(2);
                rank.expect_end(2, State::Disconnected);
                rank.dial(2);
                rank.exchange_messages(1);
                rank.poll_a_while();
            }
            1 => rank.exchange_messages(0),
            _ => {
                rank.expect_end(0, State::Failed);
                rank.dial(0);
                rank.poll_a_while();
            }
        }
    })
}

pub fn a_peer_that_is_cut_off_before_it_is_connected_stays_out() -> Case {
    Case::new(3, |rank| {
        if rank.me == 0 {
            // One peer has had no contact with us so far, and we are connecting to the other.
            rank.disconnect(1);
            rank.dial(2);
            rank.disconnect(2);
        }
        rank.silent_barrier();
        if rank.me != 0 {
            rank.dial(0);
            let end = rank.state_after(0, &[State::Connecting, State::Up]);
            assert_ne!(end, State::Closed, "being cut off looks like a goodbye");
        }
        // Rank 0 polls here, and fails on any event that names either.
        rank.barrier();
    })
}

pub fn a_restarted_peer_is_heard_or_told_that_it_is_not() -> Case {
    Case::new(2, |rank| {
        let close = |rank: &mut Rank<'_>| {
            rank.until("close to be ready", |rank| rank.btl().close().is_ready());
        };
        rank.star();
        if rank.me == 0 {
            rank.expect_end(1, State::Closed);
        } else {
            close(rank);
        }
        rank.barrier();
        // From here on, a new connection with the same number is no fault.
        *rank.log(rank.other()) = PeerLog::default();
        rank.silent_barrier();
        if rank.me == 0 {
            if rank.gather(&[], Duration::ZERO)[1] == [1] {
                rank.expect_connected(1);
                rank.receive(1, 100);
                rank.expect_end(1, State::Closed);
            }
            return rank.log(1).inbox.clear();
        }
        rank.reopen(rank.identity);
        let address = rank.addresses[0].clone();
        let is_sent = rank.dial_at(0, &address).is_ok()
            && rank.state_after(0, &[State::Connecting]) == State::Up
            && rank
                .wait("room", |rank| {
                    Some(rank.try_send(0, 100)).filter(|sent| *sent != Err(SendError::Busy))
                })
                .is_ok();
        close(rank);
        let is_unaware = is_sent && rank.log(0).state == State::Up;
        rank.silent_gather(&[is_unaware.into()]);
        rank.drop_endpoint();
    })
}
