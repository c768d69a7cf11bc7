//! Each documented limit can be reached, and going past it gives an error that says so.

use std::fs;

use pml::{
    Builder, Context, Convert, ConvertError, Deadline, Dest, Error, Pack, Rank, Tag, Unconnected,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::stack::{Stack, on_every_stack, other};

const MOST_RANKS: u32 = 1 << 24;

on_every_stack!(a_message_too_long_to_hold_stays_until_a_receive_takes_its_start);

#[track_caller]
fn assert_refused(opened: pml::Result<Unconnected>, words: &str) {
    let error = opened.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn the_first_and_last_of_the_most_ranks_talk_and_one_more_is_refused() {
    let stack = Stack::new("sm");
    testkit::processes(2, |me| {
        let ranks = [Rank(0), Rank(MOST_RANKS - 1)];
        let (mine, theirs) = (me.rank() as usize, 1 - me.rank() as usize);
        let unconnected = stack.builder().open(ranks[mine], MOST_RANKS).unwrap();
        let address = me.all_gather(unconnected.address()).swap_remove(theirs);
        let worker = unconnected.connect_with(move |_| Ok(address.clone())).unwrap();
        let (peer, mut heard) = ((ranks[theirs], Tag(u32::MAX)), [0; 100]);
        let status = worker.send_recv(peer, &[ranks[mine].0; 100], peer, &mut heard).unwrap();
        assert_eq!((status.rank, heard), (ranks[theirs], [ranks[theirs].0; 100]));
        worker.close().unwrap();
    });
    assert_refused(stack.builder().open(Rank(0), MOST_RANKS + 1), "at most 16777216 ranks");
    assert_refused(stack.builder().open(Rank(0), 0), "no rank 0 in a job of 0");
}

#[test]
fn sixteen_transports_of_ones_own_open_and_seventeen_do_not() {
    let open = |count| {
        let add = |builder: Builder, _| {
            let network = btl::local::Network::new(Default::default()).unwrap();
            builder.transport(move |identity| network.open(identity))
        };
        (0..count).fold(Stack::new("self").builder(), add).open(Rank(0), 2)
    };
    open(16).unwrap();
    assert_refused(open(17), "16 transports");
}

#[test]
fn there_is_no_context_above_the_highest() {
    assert!(Context::new(Context::MAX_ID).is_some());
    assert_eq!([Context::MAX_ID + 1, u32::MAX].map(Context::new), [None, None]);
}

/// So many sevens.
struct Sevens(usize);

impl Pack for Sevens {
    fn packed_len(&self) -> usize {
        self.0
    }

    fn pack(&self, _: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        out.fill(7);
        Ok(())
    }
}

fn a_message_too_long_to_hold_stays_until_a_receive_takes_its_start(stack: Stack) {
    const LONGEST: usize = isize::MAX as usize;
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        if worker.rank() == Rank(0) {
            worker.attach_buffer(vec![0; 100])?;
            let buffered = worker.send(Dest::from(peer).buffered(), &Convert(Sevens(LONGEST)));
            assert!(matches!(buffered, Err(Error::NoBufferSpace { needed: LONGEST, .. })));
            return worker.send(peer, &Convert(Sevens(LONGEST)));
        }
        assert_eq!(worker.recv_vec::<u8>(peer), Err(Error::OutOfMemory));
        assert_eq!(worker.probe(peer, Deadline::Now)?.len, LONGEST);
        let mut start = [0_u8; 3];
        let error = worker.recv(peer, &mut start).unwrap_err();
        assert!(matches!(error, Error::Truncated { status, .. } if status.len == LONGEST));
        assert_eq!(start, [7; 3]);
        Ok(())
    });
}

#[test]
fn a_message_longer_than_any_allocation_is_refused() {
    let worker = pml::Worker::join().unwrap();
    for len in [usize::MAX, isize::MAX as usize + 1] {
        let error = worker.send((Rank(0), Tag(0)), &Convert(Sevens(len))).unwrap_err();
        assert!(matches!(error, Error::Buffer { .. }), "{error}");
    }
    worker.close().unwrap();
}

#[test]
fn requests_are_refused_when_memory_runs_out_and_those_before_them_still_work() {
    Stack::new("sm").run(2, |worker, me| {
        let peer = (other(worker), Tag(0));
        worker.barrier()?;
        if worker.rank() == Rank(1) {
            me.barrier();
            return worker.send(peer, &[42_u8]);
        }
        let first = worker.irecv(peer, vec![0_u8]);
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
        let (usual, mapped) = (getrlimit(Resource::As), pages * rustix::param::page_size() as u64);
        setrlimit(Resource::As, Rlimit { current: Some(mapped + (8 << 20)), ..usual }).unwrap();
        let refusal = loop {
            let receive = worker.irecv(peer, Vec::<u8>::new());
            match receive.outcome() {
                Some(outcome) => break outcome,
                None => std::mem::forget(receive),
            }
        };
        setrlimit(Resource::As, usual).unwrap();
        assert_eq!(refusal, Err(Error::OutOfMemory));
        me.barrier();
        assert_eq!(first.wait()?.1, [42]);
        Ok(())
    });
}
