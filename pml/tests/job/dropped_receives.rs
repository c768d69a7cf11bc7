//! A receive that nobody waits for consumes no message, whatever stage it has reached.

use std::time::Duration;

use pml::{
    Any, Convert, ConvertError, Deadline, Error, Owned, Pieces, Rank, Result, Sink, Stride,
    Strided, Tag, Unpack, Worker,
};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, counter, on_every_stack, other};

/// Empty, inline, one packet, several packets, and a handshake.
const LENGTHS: [usize; 5] = [0, 8, 1000, 40_000, 1 << 20];

on_every_stack!(
    the_message_comes_back_whole_from_every_kind_of_buffer,
    messages_come_back_in_the_order_sent,
    a_message_that_comes_back_goes_to_a_receive_that_was_waiting,
    a_select_loop_gets_every_message_in_order,
    a_scope_that_fails_and_a_send_recv_that_fails_consume_nothing,
    the_news_of_a_death_is_not_lost_with_a_dropped_receive
);

/// Takes a message and forgets it, or fails half-way.
struct Drain {
    fails: bool,
}

impl Unpack for Drain {
    fn capacity(&self) -> usize {
        1 << 20
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), ConvertError> {
        if self.fails { Err("it is full".into()) } else { Ok(()) }
    }
}

/// Drops a receive that has just matched, then one that may be further on, then one that is over.
fn drop_at_each_stage<B: Sink + Owned>(worker: &Worker, buffer: impl Fn() -> B) -> Result<()> {
    let from = (other(worker), Any);
    worker.probe(from, Deadline::Never)?;
    drop(worker.irecv(from, buffer()));
    let _ = worker.irecv(from, buffer()).test();
    worker.irecv(from, buffer()).wait_until(Deadline::Never)
}

fn the_message_comes_back_whole_from_every_kind_of_buffer(stack: Stack) {
    const KINDS: u32 = 8;
    let cases = || LENGTHS.into_iter().flat_map(|len| (0..KINDS).map(move |kind| (len, kind)));
    for way in ["auto", "put", "copy"].into_iter().take(if stack.slow { 1 } else { 3 }) {
        stack.with("rendezvous", way).run(2, |worker, _| {
            let peer = other(worker);
            for (len, kind) in cases() {
                if worker.rank() == Rank(0) {
                    worker.send((peer, Tag(kind)), &pattern(kind.into(), len))?;
                    continue;
                }
                let stride = Stride { start: 1, block: 4, step: 5, count: len / 4 };
                let strided = || Box::new(Strided::new(vec![0_u8; 2 * len], stride).unwrap());
                let pieces = || Box::new(Pieces::new([vec![0_u8; 3], vec![0; len]]));
                match kind {
                    0 => drop_at_each_stage(worker, || vec![0_u8; len + 1])?,
                    1 => drop_at_each_stage(worker, || vec![0_u8; len / 2])?,
                    2 => drop_at_each_stage(worker, strided)?,
                    3 => drop_at_each_stage(worker, pieces)?,
                    4 => drop_at_each_stage(worker, || Box::new(Convert(Drain { fails: false })))?,
                    5 => drop_at_each_stage(worker, || Box::new(Convert(Drain { fails: true })))?,
                    6 => drop_at_each_stage(worker, || Box::new(Convert(Choosy(Vec::new()))))?,
                    _ => drop(worker.mprobe((peer, Any), Deadline::Never)?.irecv(vec![0_u8; len])),
                }
                let (status, bytes) = worker.recv_vec((peer, Any))?;
                assert_eq!((status.tag, bytes.len()), (Tag(kind), len));
                assert_pattern(kind.into(), &bytes);
            }
            worker.barrier()?;
            assert_eq!(counter(worker, "pml_unexpected"), 0);
            Ok(())
        });
    }
}

/// Takes the first fragment of a message, which it can give back, and fails at the next.
struct Choosy(Vec<u8>);

impl Unpack for Choosy {
    fn capacity(&self) -> usize {
        1 << 20
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        if offset > 1000 {
            return Err("that is enough".into());
        }
        self.0.extend(data);
        Ok(())
    }

    fn can_repack(&self) -> bool {
        true
    }

    fn repack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        out.copy_from_slice(&self.0[offset..][..out.len()]);
        Ok(())
    }
}

fn messages_come_back_in_the_order_sent(stack: Stack) {
    const COUNT: u64 = 60;
    let len = |serial: u64| LENGTHS[1 + serial as usize % 4];
    stack.run(2, |worker, _| {
        let peer = other(worker);
        let tag = |serial: u64| Tag(serial as u32 % 3);
        for seed in 0..stack.scaled(4).max(1) {
            if worker.rank() == Rank(0) {
                worker.barrier()?;
                let send = |serial| worker.isend((peer, tag(serial)), pattern(serial, len(serial)));
                let sends: Vec<_> = (0..COUNT).map(send).collect();
                worker.barrier()?;
                worker.wait_all(&sends, Deadline::Never)?;
                continue;
            }
            // Some match on arrival and some when posted, and a third of the messages just wait.
            let post = |at: u32| worker.irecv((peer, Tag(at % 2)), vec![0_u8; 1 << 20]);
            let mut receives: Vec<_> = (0..20).map(post).collect();
            worker.barrier()?;
            worker.barrier()?;
            receives.extend((0..30).map(post));
            fastrand::Rng::with_seed(seed as u64).shuffle(&mut receives);
            drop(receives);
            for serial in 0..COUNT {
                let (status, bytes) = worker.recv_vec((Any, Any))?;
                assert_eq!((status.tag, status.len), (tag(serial), len(serial)));
                assert_pattern(serial, &bytes);
            }
        }
        worker.barrier()
    });
}

fn a_message_that_comes_back_goes_to_a_receive_that_was_waiting(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        for len in LENGTHS {
            if worker.rank() == Rank(0) {
                worker.send(peer, &pattern(1, len))?;
            } else {
                worker.probe(peer, Deadline::Never)?;
                let [first, second] = [(); 2].map(|()| worker.irecv(peer, vec![0_u8; len]));
                drop(first);
                assert_pattern(1, &second.wait()?.1);
            }
            worker.barrier()?;
        }
        Ok(())
    });
}

fn a_select_loop_gets_every_message_in_order(stack: Stack) {
    let count = stack.scaled(256) as u64;
    let len = |serial: u64| LENGTHS[1 + serial as usize % 4];
    stack.start(2, |worker, _| {
        let peer = (other(&worker), Tag(0));
        if worker.rank() == Rank(0) {
            (0..count).try_for_each(|serial| worker.send(peer, &pattern(serial, len(serial))))?;
            return worker.close();
        }
        let handle = worker.into_handle()?;
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let mut serial = 0;
            while serial < count {
                tokio::select! {
                    received = handle.irecv(peer, vec![0_u8; len(serial)]) => {
                        let (status, bytes) = received.unwrap();
                        assert_eq!(status.len, len(serial));
                        assert_pattern(serial, &bytes);
                        serial += 1;
                    }
                    () = tokio::task::yield_now() => {}
                }
            }
        });
        handle.close()
    });
}

fn a_scope_that_fails_and_a_send_recv_that_fails_consume_nothing(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        for len in LENGTHS {
            if worker.rank() == Rank(0) {
                worker.send(peer, &pattern(1, len))?;
                continue;
            }
            let mut buffer = vec![0_u8; len];
            worker.probe(peer, Deadline::Never)?;
            let outcome: Result<(), Box<dyn std::error::Error>> = worker.try_scope(|scope| {
                scope.irecv(peer, &mut buffer);
                scope.irecv((Any, Tag(1)), &mut [0_u8; 0]);
                Err("the caller's own".into())
            });
            assert_eq!(outcome.unwrap_err().to_string(), "the caller's own");
            buffer.fill(0);
            let exchanged = worker.send_recv((Rank(2), Tag(0)), "", peer, &mut buffer);
            assert!(matches!(exchanged, Err(Error::InvalidRank { .. })));
            buffer.fill(0);
            assert_eq!(worker.recv(peer, &mut buffer)?.len, len);
            assert_pattern(1, &buffer);
        }
        Ok(())
    });
}

fn the_news_of_a_death_is_not_lost_with_a_dropped_receive(stack: Stack) {
    stack.start(3, |worker, me| {
        worker.barrier()?;
        me.barrier();
        if worker.rank() == Rank(2) {
            me.die();
        }
        if worker.rank() == Rank(0) {
            let post = || worker.irecv((Any, Any), vec![0_u8]);
            post().wait_until(Deadline::Never)?;
            drop(post());
            let error = post().wait().unwrap_err().error;
            assert!(matches!(error, Error::PeerFailed { rank: Rank(2), .. }), "{error}");
            assert_eq!(worker.probe((Any, Any), Duration::ZERO), Err(Error::TimedOut));
        }
        me.barrier();
        Ok(())
    });
}

#[test]
fn a_message_that_has_all_arrived_outlives_its_sender_between_two_receives() {
    Stack::new("sm").with("rendezvous", "put").start(2, |worker, me| {
        let (peer, len) = ((other(&worker), Tag(0)), 1 << 20);
        worker.barrier()?;
        if worker.rank() == Rank(0) {
            let send = worker.isend(peer, pattern(1, len));
            me.barrier();
            send.wait()?;
            me.barrier();
            return Ok(());
        }
        worker.probe(peer, Deadline::Never)?;
        drop(worker.irecv(peer, vec![0_u8; len]));
        let second = worker.irecv(peer, vec![0_u8; len]);
        (0..2).for_each(|_| me.barrier());
        worker.disconnect(peer.0)?;
        assert_pattern(1, &second.wait()?.1);
        Ok(())
    });
}

/// Drops whatever it holds when its message comes.
struct Dropper(Option<Box<dyn Send>>);

impl Unpack for Dropper {
    fn capacity(&self) -> usize {
        1
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), ConvertError> {
        self.0 = None;
        Ok(())
    }
}

#[test]
fn a_request_or_message_that_a_convertor_drops_does_not_linger() {
    Stack::new("sm").start(1, |worker, _| {
        let (handle, me) = (worker.into_handle()?, |tag| (Rank(0), Tag(tag)));
        let offer = handle.isend(pml::Dest::from(me(2)).synchronous(), vec![2_u8]);
        let held = (handle.irecv(me(1), vec![0]), handle.mprobe(me(2), Deadline::Never)?);
        handle.send(me(0), &[0_u8])?;
        handle.recv(me(0), &mut Convert(Dropper(Some(Box::new(held)))))?;

        offer.wait()?;
        handle.send(me(1), &[1_u8])?;
        assert_eq!(handle.recv_vec::<u8>(me(1))?.1, [1]);
        handle.close()
    });
}
