//! Making connections, and failing to.

use std::thread;

use crate::conformance::Case;
use crate::conformance::rank::{A_WHILE, PLAIN, State, pattern};
use crate::{Identity, Peer, SendError};

pub fn the_passive_side_needs_no_address_and_may_speak_first() -> Case {
    Case::new(2, |rank| {
        if rank.me == 0 {
            rank.expect_connected(1);
            rank.send(1, 8);
        } else {
            let address = rank.addresses[0].clone();
            assert!(rank.btl().affinity(&address).is_some(), "a working path has no affinity");
            rank.dial(0);
            rank.receive(0, 8);
        }
        rank.exchange_messages(rank.other());
    })
}

pub fn simultaneous_connects_make_one_connection() -> Case {
    Case::new(4, |rank| {
        let others: Vec<u32> = (0..4).filter(|&peer| peer != rank.me).collect();
        others.iter().for_each(|&peer| rank.dial(peer));
        // Nobody polls until everybody has asked.
        rank.silent_barrier();
        for &peer in &others {
            rank.expect_connected(peer);
            (0..5).for_each(|_| rank.send(peer, 32));
        }
        for &peer in &others {
            (0..5).for_each(|_| rank.receive(peer, 32));
        }
        rank.poll_a_while();
    })
}

pub fn connecting_again_does_nothing() -> Case {
    Case::new(2, |rank| {
        let peer = rank.other();
        if rank.me == 0 {
            rank.dial(peer);
            rank.dial(peer);
        }
        rank.expect_connected(peer);
        rank.dial(peer);
        rank.exchange_messages(peer);
        rank.poll_a_while();
        rank.exchange_messages(peer);
    })
}

pub fn a_peer_that_is_not_polling_is_waited_for() -> Case {
    Case::new(2, |rank| {
        if rank.me == 0 {
            rank.dial(1);
        } else {
            thread::sleep(5 * A_WHILE);
        }
        rank.expect_connected(rank.other());
        rank.exchange_messages(rank.other());
    })
}

pub fn nothing_is_sent_without_a_connection() -> Case {
    Case::new(2, |rank| {
        for peer in [0, 1, 2, rank.identity.peers, u32::MAX].map(Peer) {
            let btl = rank.btl();
            assert_eq!(btl.send(peer, PLAIN, &[1], &[2]), Err(SendError::NotConnected));
            let refusal = btl.send_with(peer, PLAIN, 8, &mut |_| panic!("a refused fill ran"));
            assert_eq!(refusal, Err(SendError::NotConnected));
        }
        rank.silent_barrier();
        rank.star();
        rank.exchange_messages(rank.other());
    })
}

pub fn an_invalid_number_is_an_error_and_no_event_follows() -> Case {
    Case::new(2, |rank| {
        let address = rank.addresses[rank.other() as usize].clone();
        for peer in [rank.me, rank.identity.peers, u32::MAX].map(Peer) {
            assert!(rank.btl().connect(peer, &address).is_err(), "{peer} was accepted");
            rank.btl().disconnect(peer);
        }
        rank.poll_a_while();
        rank.star();
        rank.exchange_messages(rank.other());
    })
}

pub fn a_damaged_address_connects_to_nobody() -> Case {
    Case::new(2, |rank| {
        let other = rank.other();
        // Longer random bytes might happen to be the address of some unrelated host.
        for rubbish in [vec![], vec![0], vec![0; 15], vec![0xff; 15], pattern(1, 7), pattern(2, 15)]
        {
            rank.btl().affinity(&rubbish);
            assert!(rank.dial_at(other, &rubbish).is_err(), "{rubbish:?} was taken for an address");
        }
        let whole = rank.addresses[other as usize].clone();
        for len in 0..whole.len() {
            rank.btl().affinity(&whole[..len]);
        }
        for (absent, len) in (2..).zip([1, 4, 15, 17, whole.len() / 2, whole.len() - 1]) {
            if len < whole.len() && rank.dial_at(absent, &whole[..len]).is_ok() {
                let state = rank.state_after(absent, &[State::Connecting]);
                assert_eq!(state, State::Unreachable, "an address cut to {len} bytes");
            }
        }
        rank.barrier();
        rank.star();
        rank.exchange_messages(other);
    })
}

pub fn an_endpoint_that_is_gone_is_unreachable() -> Case {
    Case::new(4, |rank| {
        match rank.me {
            2 => return rank.die(),
            3 => return rank.leave(),
            _ => rank.silent_barrier(),
        }
        for gone in [2, 3] {
            rank.dial(gone);
            rank.expect_end(gone, State::Unreachable);
        }
        rank.dial(rank.other());
        rank.expect_connected(rank.other());
        rank.exchange_messages(rank.other());
    })
}

pub fn an_unreachable_peer_may_still_connect_to_us() -> Case {
    Case::new(2, |rank| {
        if rank.me == 1 {
            rank.reopen(rank.identity);
        }
        rank.silent_barrier();
        if rank.me == 0 {
            // This is the address of the endpoint that rank 1 had before.
            rank.dial(1);
            rank.expect_end(1, State::Unreachable);
        }
        rank.barrier();
        if rank.me == 0 {
            rank.state_after(1, &[State::Unreachable]);
        } else {
            rank.dial(0);
            rank.expect_connected(0);
        }
        rank.exchange_messages(rank.other());
    })
}

pub fn a_peer_that_claims_an_invalid_number_is_refused() -> Case {
    Case::new(2, |rank| {
        if rank.me == 1 {
            let beyond = rank.identity.peers;
            rank.reopen(Identity::new(Peer(beyond), beyond + 1));
            rank.dial(0);
            // A transport that connects without waiting for an answer learns of the refusal later.
            let end = rank.state_after(0, &[State::Connecting, State::Up]);
            assert_ne!(end, State::Closed);
        }
        // Rank 0 polls here, and fails on any event that names the refused peer.
        rank.barrier();
    })
}

pub fn a_peer_that_came_and_went_is_closed_not_unreachable() -> Case {
    Case::new(2, |rank| {
        if rank.me == 1 {
            rank.dial(0);
            rank.expect_connected(0);
            (0..3).for_each(|_| rank.send(0, 100));
            return rank.leave();
        }
        // Rank 1 connects, sends and closes before rank 0 polls, if the transport allows that. If
        // not, rank 0 polls to let it finish.
        rank.gather(&[], 3 * A_WHILE);
        rank.dial(1);
        (0..3).for_each(|_| rank.receive(1, 100));
        rank.expect_end(1, State::Closed);
        rank.poll_a_while();
    })
}
