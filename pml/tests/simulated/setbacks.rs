//! A fault at this end fails the operations that met it, and condemns no other rank.

use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use btl::local::{Local, Network};
use btl::{Armed, Btl, ErrorKind, Event, Inspect, Kind, Peer, Rma, SendError};
use pml::{Any, Builder, Deadline, Error, Rank, Tag, Worker};
use testkit::CountingAllocator;

use crate::network::{bare, drive, job, network, plain};

/// While it is set, the fault is there.
type Fault = Arc<AtomicBool>;

/// During the fault it has no descriptor for a connection, and panics at the start of a transfer.
/// Given a list, it keeps the peers that it refuses there, and refuses them by an event.
struct Troubled(Local, Fault, Option<Vec<Peer>>);

fn exhausted() -> btl::Error {
    btl::Error::new(ErrorKind::Exhausted, "not now")
}

impl Inspect for Troubled {
    fn family(&self) -> &'static str {
        self.0.family()
    }
}

// SAFETY: it owns the transport inside, lends its `Rma`, and alters no message.
unsafe impl Btl for Troubled {
    fn connect(&mut self, peer: Peer, address: &[u8]) -> btl::Result<()> {
        if self.1.load(Relaxed) {
            return self.2.as_mut().map(|refused| refused.push(peer)).ok_or_else(exhausted);
        }
        self.0.connect(peer, address)
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        if self.1.load(Relaxed) {
            resume_unwind(Box::new(()));
        }
        self.0.rma()
    }

    fn send_with(
        &mut self,
        to: Peer,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        self.0.send_with(to, kind, len, fill)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        match self.2.as_mut().and_then(Vec::pop) {
            Some(peer) => Some(Event::Unreachable { peer, error: exhausted() }),
            None => self.0.poll(),
        }
    }

    fn arm(&mut self) -> Armed {
        if self.2.as_ref().is_some_and(|refused| !refused.is_empty()) {
            Armed::Ready
        } else {
            self.0.arm()
        }
    }

    fn close(&mut self) -> Poll<()> {
        self.0.close()
    }

    fn address(&self) -> &[u8] {
        self.0.address()
    }

    fn disconnect(&mut self, peer: Peer) {
        self.0.disconnect(peer);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }
}

impl Drop for Troubled {
    fn drop(&mut self) {
        // Starts the count of the heap again, so that a test can tell what is freed after this.
        CountingAllocator::measure(|| ());
    }
}

fn troubled(network: &Network, fault: &Fault, by_event: bool) -> Builder {
    let (network, fault) = (network.clone(), Arc::clone(fault));
    bare().transport(move |identity| {
        Ok(Troubled(network.open(identity)?, fault, by_event.then(Vec::new)))
    })
}

/// Runs `body` on jobs of three in which rank 0 can contact nobody until the fault is cleared:
/// once for want of addresses, and for want of descriptors, said at once and said later.
fn with_each_fault(body: impl Fn(&[Worker], &Fault)) {
    let _watchdog = testkit::watchdog();
    for (in_lookup, by_event) in [(true, false), (false, false), (false, true)] {
        let (net, fault) = (network(|config| config.rma = false), Arc::new(AtomicBool::new(true)));
        let first = if in_lookup { plain(bare(), &net) } else { troubled(&net, &fault, by_event) };
        let builders = [first, plain(bare(), &net), plain(bare(), &net)];
        let opened = (0..).zip(builders).map(|(rank, it)| it.open(Rank(rank), 3).unwrap());
        let opened: Vec<_> = opened.collect();
        let addresses: Vec<_> = opened.iter().map(|it| Some(it.address().to_vec())).collect();
        let workers = opened.into_iter().enumerate().map(|(me, unconnected)| {
            let (mut addresses, fault) = (addresses.clone(), Arc::clone(&fault));
            let lookup = move |Rank(rank)| match in_lookup && me == 0 && fault.load(Relaxed) {
                true => Err(io::Error::other("not now")),
                false => Ok(addresses[rank as usize].take().expect("it is asked for only once")),
            };
            unconnected.connect_with(lookup).unwrap()
        });
        body(&workers.collect::<Vec<_>>(), &fault);
    }
}

#[track_caller]
fn assert_put_off<T: std::fmt::Debug>(outcome: pml::Result<T>, rank: u32) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
    assert!(error.rank() == Some(Rank(rank)) && error.to_string().contains("not now"), "{error}");
}

#[track_caller]
fn assert_passes(workers: &[Worker], from: usize, to: usize) {
    let send = workers[from].isend((workers[to].rank(), Tag(0)), "hello");
    drive(workers, || send.outcome().is_some());
    send.wait().unwrap();
    assert_eq!(workers[to].recv_vec::<u8>((workers[from].rank(), Tag(0))).unwrap().1, b"hello");
}

#[test]
fn a_rank_that_could_not_be_contacted_can_be_later() {
    with_each_fault(|workers, fault| {
        for rank in [1, 2, 1] {
            let peer = (Rank(rank), Tag(0));
            assert_put_off(workers[0].send(peer, "early"), rank);
            assert_put_off(workers[0].recv(peer, &mut [0_u8]), rank);
            assert_put_off(workers[0].probe(peer, Deadline::Never), rank);
        }
        // It may call us while the fault lasts.
        assert_passes(workers, 2, 0);
        fault.store(false, Relaxed);
        assert_passes(workers, 0, 1);
        assert_passes(workers, 0, 2);
    });
}

#[test]
fn a_wildcard_that_can_contact_nobody_says_why_and_the_next_tries_again() {
    with_each_fault(|workers, fault| {
        assert_put_off(workers[0].recv((Any, Any), &mut [0_u8]), 1);
        assert_put_off(workers[0].probe((Any, Any), Deadline::Never), 2);
        assert_put_off(workers[0].recv((Any, Any), &mut [0_u8]), 1);
        fault.store(false, Relaxed);
        let receive = workers[0].irecv((Any, Any), vec![0_u8; 5]);
        workers[0].arm();
        let send = workers[1].isend((Rank(0), Tag(0)), "hello");
        drive(workers, || send.outcome().is_some() && receive.outcome().is_some());
        assert_eq!(receive.wait().unwrap().1, b"hello");
    });
}

#[test]
fn a_barrier_whose_message_cannot_be_sent_fails_for_those_who_wait_for_it_and_stays_failed() {
    with_each_fault(|workers, fault| {
        assert_put_off(workers[0].barrier(), 1);
        fault.store(false, Relaxed);
        for worker in &workers[1..] {
            let receive = worker.irecv((Rank(0), Tag(0)), vec![0_u8]);
            drive(workers, || receive.outcome().is_some());
            assert_eq!(receive.wait().unwrap_err().error.rank(), Some(Rank(0)));
        }
        assert_put_off(workers[0].barrier(), 1);
    });
}

#[test]
fn a_close_that_waits_refuses_new_traffic_both_ways_and_still_delivers() {
    let (_watchdog, net) = (testkit::watchdog(), network(|_| {}));
    let mut workers = job(2, |_| plain(bare(), &net));
    // This opens the short cut for later sends.
    assert_passes(&workers, 1, 0);
    let (other, closer) = (workers.remove(1), workers.remove(0).into_handle().unwrap());
    drop(closer.isend((Rank(1), Tag(0)), vec![7_u8; 1 << 20]));
    std::thread::scope(|scope| {
        let close = scope.spawn(|| closer.clone().close());
        let is_closed = |error| matches!(error, Error::PeerClosed { rank: Rank(0), .. });
        assert!(is_closed(other.recv((Rank(0), Tag(1)), &mut [0_u8]).unwrap_err()));
        assert!(is_closed(other.send((Rank(0), Tag(1)), "too late").unwrap_err()));
        assert_eq!(closer.barrier(), Err(Error::Closed));
        assert!(other.recv_vec::<u8>((Rank(0), Tag(0))).unwrap().1 == vec![7; 1 << 20]);
        assert_eq!(close.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_new_vector_outlives_a_transport_that_panics_while_filling_it() {
    const LEN: usize = 4 << 20;
    let (net, fault) = (network(|_| {}), Fault::default());
    let workers =
        job(2, |rank| if rank == 0 { troubled(&net, &fault, false) } else { plain(bare(), &net) });
    let send = workers[1].isend((Rank(0), Tag(0)), vec![1_u8; LEN]);
    drive(&workers, || workers[0].probe((Rank(1), Tag(0)), Deadline::Now).is_ok());

    fault.store(true, Relaxed);
    let receive = AssertUnwindSafe(|| workers[0].recv_vec::<u8>((Rank(1), Tag(0))));
    let (outcome, since_shut_down) = CountingAllocator::measure(|| catch_unwind(receive));
    assert!(outcome.is_err() && since_shut_down.held < -(LEN as isize) / 2, "{since_shut_down:?}");
    assert!(send.wait().is_err());
}

#[test]
fn a_worker_that_cannot_keep_its_own_message_leaves_no_later_one_half_arrived() {
    let _watchdog = testkit::watchdog();
    let cut_off = |&seed: &u64| {
        let worker = job(1, |_| bare()).remove(0);
        let me = |tag| (Rank(0), Tag(tag));
        // The first may find no room for its envelope, while the second's first piece is queued.
        let _sends = [8, 64 << 10].map(|len| worker.isend(me(len), vec![0_u8; len as usize]));
        let out_of_memory = testkit::OutOfMemory { seed, odds: 2, smallest: 4096 };
        out_of_memory.during(|| while worker.progress() {});
        let receive = worker.irecv(me(64 << 10), vec![0_u8; 64 << 10]);
        while worker.progress() {}
        let outcome = receive.outcome().unwrap_or_else(|| panic!("seed {seed} would hang"));
        matches!(outcome, Err(Error::PeerFailed { .. }))
    };
    assert!((0..64).filter(cut_off).count() > 0);
}

#[test]
fn a_message_that_cannot_be_put_back_is_never_passed_over_in_silence() {
    let is_cut_off = |&later: &u8| {
        let net = network(|config| config.window = 256);
        let workers = job(2, |_| plain(bare(), &net));
        let from = (Rank(0), Tag(0));
        let first = workers[1].irecv(from, vec![0_u8]);
        (0..=later).for_each(|serial| workers[0].send((Rank(1), Tag(0)), &[serial]).unwrap());
        drive(&workers, || {
            crate::network::values(&workers[1], "pml_unexpected")[0] == u64::from(later)
        });
        testkit::OutOfMemory::of_at_least(4096).during(|| drop(first));
        match workers[1].recv_vec::<u8>(from) {
            Ok((_, serial)) => assert_eq!(serial, [0], "with {later} behind it"),
            Err(error) => return matches!(error, Error::PeerFailed { .. }),
        }
        false
    };
    assert!((1..130).filter(is_cut_off).count() > 0);
}
