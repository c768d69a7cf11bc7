//! Back-pressure, fairness, and sleeping.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use rustix::event::epoll;

use crate::conformance::Case;
use crate::conformance::rank::{PLAIN, Rank, State, numbered};
use crate::{Armed, Limits, Peer, SendError};

/// The length of the messages that fill windows. An empty one ends a stream of them.
const BULK: usize = Limits::MIN_MESSAGE;

/// A transport that takes this many for a peer that reads none has no window.
const ENDLESS: u64 = 256 << 10;

impl Rank<'_> {
    /// Sends to `peer`, which is not polling, until there is nothing to do but sleep.
    #[track_caller]
    pub(super) fn saturate(&mut self, peer: u32) -> Armed {
        self.poll_until_idle(|rank| {
            let (me, number) = (rank.me, rank.log(peer).sent);
            assert!(number < ENDLESS, "a send to a peer that reads nothing is never busy");
            let mut runs = 0;
            let sent = rank.btl().send_with(Peer(peer), PLAIN, BULK, &mut |room| {
                runs += 1;
                room.copy_from_slice(&numbered(me, number, BULK));
            });
            assert!(
                matches!((sent, runs), (Ok(()), 1) | (Err(SendError::Busy), 0)),
                "{sent:?}, and the fill ran {runs} times"
            );
            rank.log(peer).sent += runs;
            sent.is_ok()
        })
    }

    /// Receives from `peer` up to its empty message.
    #[track_caller]
    fn drain(&mut self, peer: u32) {
        while self.receive_any(peer) > 0 {}
    }
}

pub fn busy_consumes_nothing_and_room_wakes_the_sender() -> Case {
    Case::new(2, |rank| {
        rank.star();
        for _ in 0..3 {
            rank.silent_barrier();
            if rank.me == 0 {
                rank.silent_barrier();
                rank.drain(1);
            } else {
                let armed = rank.saturate(0);
                rank.silent_barrier();
                rank.sleep(armed, "a wake-up for room");
                rank.send(0, 0);
            }
        }
    })
}

pub fn a_full_window_holds_up_no_other_peer() -> Case {
    Case::new(3, |rank| {
        rank.star();
        rank.silent_barrier();
        match rank.me {
            0 => {
                rank.saturate(1);
                (0..20).for_each(|_| rank.exchange_messages(2));
                rank.silent_barrier();
                rank.send(1, 0);
            }
            1 => {
                rank.silent_barrier();
                rank.drain(0);
            }
            _ => {
                (0..20).for_each(|_| rank.exchange_messages(0));
                rank.silent_barrier();
            }
        }
    })
}

pub fn both_directions_can_be_saturated_at_once() -> Case {
    Case::new(2, |rank| {
        rank.star();
        let peer = rank.other();
        for _ in 0..3 {
            // Neither side polls, so neither makes room for the other.
            rank.silent_barrier();
            while rank.try_send(peer, BULK).is_ok() {
                assert!(rank.log(peer).sent < ENDLESS, "a send is never busy");
            }
            rank.silent_barrier();
            let max = rank.max_message(peer);
            [BULK, 8, 8, 8, BULK, 8, 8, max]
                .repeat(20)
                .into_iter()
                .for_each(|len| rank.send(peer, len));
            rank.send(peer, 0);
            rank.drain(peer);
            rank.barrier();
        }
    })
}

pub fn a_flood_hides_no_other_peer_nor_its_coming_and_going() -> Case {
    Case::new(4, |rank| {
        const FLOODERS: [u32; 2] = [1, 2];
        match rank.me {
            0 => FLOODERS.into_iter().for_each(|peer| rank.receive(peer, BULK)),
            3 => {}
            _ => {
                rank.dial(0);
                rank.expect_connected(0);
                rank.send(0, BULK);
            }
        }
        rank.barrier();
        match rank.me {
            0 => {
                // A reader that is slower than the flood always has an event to find.
                let slowly = |rank: &mut Rank<'_>, what, done: fn(&mut Rank<'_>) -> bool| {
                    rank.until(what, |rank| {
                        thread::sleep(Duration::from_micros(100));
                        for peer in FLOODERS {
                            while !rank.log(peer).inbox.is_empty() {
                                rank.receive(peer, BULK);
                            }
                        }
                        done(rank)
                    });
                };
                slowly(rank, "a turn for each flood", |rank| {
                    FLOODERS.into_iter().all(|peer| rank.log(peer).received > 50)
                });
                slowly(rank, "a newcomer's messages", |rank| rank.log(3).inbox.len() == 5);
                (0..5).for_each(|_| rank.receive(3, 8));
                rank.send(3, 0);
                slowly(rank, "a newcomer's death", |rank| rank.log(3).state == State::Failed);
                FLOODERS.into_iter().for_each(|peer| rank.send(peer, 0));
                FLOODERS.into_iter().for_each(|peer| rank.drain(peer));
            }
            3 => {
                // So that the flood is under way.
                rank.poll_a_while();
                rank.dial(0);
                rank.expect_connected(0);
                (0..5).for_each(|_| rank.send(0, 8));
                rank.receive(0, 0);
                rank.die();
            }
            _ => {
                while rank.log(0).inbox.is_empty() {
                    rank.send(0, BULK);
                    rank.step();
                }
                rank.receive(0, 0);
                rank.send(0, 0);
            }
        }
    })
}

pub fn a_sleeper_is_woken_by_each_event() -> Case {
    Case::new(2, |rank| {
        if rank.me == 1 {
            rank.silent_barrier();
            rank.dial(0);
            rank.expect_connected(0);
            rank.barrier();
            for _ in 0..10 {
                rank.silent_barrier();
                rank.send(0, 8);
            }
            rank.silent_barrier();
            return rank.leave();
        }
        // Each time, rank 1 acts only after we have armed.
        let sleep_as_armed = |rank: &mut Rank<'_>, what| {
            let armed = rank.poll_until_idle(|_| false);
            rank.silent_barrier();
            rank.sleep(armed, what);
        };
        sleep_as_armed(rank, "a wake-up for a connection");
        rank.expect_connected(1);
        rank.barrier();
        for _ in 0..10 {
            sleep_as_armed(rank, "a wake-up for a message");
            rank.receive(1, 8);
        }
        sleep_as_armed(rank, "a wake-up for a goodbye");
        rank.expect_end(1, State::Closed);
    })
}

pub fn arming_misses_no_message_that_races_with_it() -> Case {
    Case::new(2, |rank| {
        rank.star();
        for _ in 0..500 {
            if rank.me == 0 {
                rank.send(1, 8);
                rank.receive(1, 8);
            } else {
                rank.receive(0, 8);
                rank.send(0, 8);
            }
        }
        // The same without the race: the message is there before `arm`, and no poll has seen it.
        rank.silent_barrier();
        if rank.me == 0 {
            rank.send(1, 8);
            rank.silent_barrier();
        } else {
            rank.silent_barrier();
            let armed = rank.btl().arm();
            rank.sleep(armed, "a wake-up for an earlier message");
            rank.receive(0, 8);
        }
    })
}

pub fn the_descriptor_works_in_an_epoll_set() -> Case {
    Case::new(2, |rank| {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).expect("an epoll set");
        let data = epoll::EventData::new_u64(0);
        epoll::add(&set, rank.btl().descriptor(), data, epoll::EventFlags::IN)
            .expect("the descriptor can be added to an epoll set");
        rank.star();
        if rank.me == 1 {
            rank.silent_barrier();
            return rank.send(0, 8);
        }
        let armed = rank.poll_until_idle(|_| false);
        rank.silent_barrier();
        rank.sleep_on(set.as_fd(), armed, "a wake-up through epoll");
        rank.receive(1, 8);
    })
}
