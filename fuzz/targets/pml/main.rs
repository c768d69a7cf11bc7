//! Packets into live workers.
//!
//! The fuzzer is the user of ranks 0 and 1, and the transport between them. While it changes no
//! packet, every message is intact. Whatever it does, no buffer is overrun, rank 2 is still served,
//! and every request ends when the other rank dies.

#![no_main]

mod tap;

use std::sync::{Arc, Mutex};

use arbitrary::Arbitrary;
use btl::Kind;
use btl::local::{Config, Network};
use fuzz::{Edit, Len, Steps, edited, pattern};
use pml::{Builder, Deadline, Dest, Pattern, Rank, Request, Tag, Worker};
use tap::{Fate, Plan, Tap};

const SIZE: u32 = 3;
const TAGS: u8 = 3;

#[derive(Debug, Arbitrary)]
struct Input {
    setup: Setup,
    steps: Steps<(bool, Step)>,
}

#[derive(Debug, Arbitrary)]
struct Setup {
    rendezvous: u8,
    two_rails: bool,
    narrow_window: bool,
    small_allowance: bool,
}

/// Something that happens at one of the two ranks.
#[derive(Debug, Arbitrary)]
enum Step {
    Send {
        len: Len,
        tag: u8,
        synchronous: bool,
    },
    Receive {
        len: Len,
        tag: Option<u8>,
    },
    /// A matched probe, and then perhaps its receive.
    Claim(Option<Len>),
    Cancel(u8),
    Retract(u8),
    Expedite(u8),
    Drop(u8),
    Progress,
    /// All ranks make progress until nothing is left to do.
    Settle,
    Doom(Fate),
    /// A packet that has come here before, or to the other rank, comes again.
    Replay {
        reflected: bool,
        age: u8,
        edits: Vec<Edit>,
    },
    Invent {
        kind: u8,
        words: Vec<u8>,
        edit: Option<Edit>,
    },
}

struct Operation<'a> {
    request: Request<&'a Worker, Vec<u8>>,
    /// For a receive, the tag that it asked for.
    wanted: Option<Option<Tag>>,
}

fn open(setup: &Setup, plans: &[Arc<Mutex<Plan>>; 2]) -> Vec<Worker> {
    let mut config = Config::default();
    config.window = if setup.narrow_window { 2 } else { 64 };
    let network = Network::new(config).unwrap();
    let settings = [
        ("btl", "self"),
        ("eager_limit", "20k"),
        ("rendezvous", ["auto", "put", "copy"][usize::from(setup.rendezvous) % 3]),
        ("unexpected_limit", if setup.small_allowance { "8k" } else { "256k" }),
    ];
    let open = |rank: u32| {
        let set = |builder: Builder, &(name, value)| builder.set(name, value).unwrap();
        let mut builder = settings.iter().fold(Builder::default(), set);
        for _ in 0..=u8::from(setup.two_rails) {
            let (network, plan) = (network.clone(), plans.get(rank as usize).cloned());
            builder = builder.transport(move |identity| {
                let is_watched = move |peer: btl::Peer| peer.0 % SIZE + rank == 1;
                Ok(Tap::new(network.open(identity)?, plan.unwrap_or_default(), is_watched))
            });
        }
        builder.open(Rank(rank), SIZE).unwrap()
    };
    let opened: Vec<_> = (0..SIZE).map(open).collect();
    let addresses: Vec<_> = opened.iter().map(|it| it.address().to_vec()).collect();
    opened.into_iter().map(|it| it.connect(addresses.clone()).unwrap()).collect()
}

fn settle(workers: &[Worker]) {
    // Arming makes a worker look at transports that it has not used yet.
    let is_busy = |worker: &&Worker| worker.progress() || worker.arm() == Deadline::Now;
    let mut rounds = 0..10_000;
    while workers.iter().filter(is_busy).count() > 0 {
        rounds.next().expect("an end to the traffic");
    }
}

/// Proves that a message of `len` bytes gets through. Rank 2 is named, so no other can match.
fn exchange(workers: &[Worker], from: u32, to: u32, len: usize) {
    let receive = workers[to as usize].irecv((Rank(from), Tag(9)), vec![0_u8; len]);
    let send = workers[from as usize].isend((Rank(to), Tag(9)), pattern(9, len));
    settle(workers);
    assert!(send.test() && receive.test(), "{}", workers[to as usize].dump().unwrap());
    assert!(receive.wait().unwrap().1 == pattern(9, len));
}

fn check(operation: Operation<'_>, other: Rank, is_honest: bool) {
    assert!(operation.request.test(), "a request outlives its peer");
    let (Ok((status, buffer)), Some(wanted)) = (operation.request.wait(), operation.wanted) else {
        return;
    };
    assert!(status.rank == other && wanted.is_none_or(|tag| tag == status.tag), "{status:?}");
    let message = &buffer[..status.len];
    assert!(!is_honest || message == pattern(status.tag.0 as u8, status.len), "{status:?}");
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let plans = [(); 2].map(|()| Arc::new(Mutex::new(Plan::default())));
    let plan = |rank: usize| plans[rank].lock().unwrap();
    let workers = open(&input.setup, &plans);
    exchange(&workers, 0, 1, 8);

    let (mut operations, mut is_honest) = ([Vec::new(), Vec::new()], true);
    for (me, step) in input.steps.0 {
        let (me, other) = (usize::from(me), Rank((!me).into()));
        let (worker, operations) = (&workers[me], &mut operations[me]);
        let tag = |number: u8| Tag((number % TAGS).into());
        let nth = |number: u8| usize::from(number).checked_rem(operations.len());
        match step {
            Step::Send { len, tag: number, synchronous } => {
                let dest = Dest::new(other, tag(number));
                let dest = if synchronous { dest.synchronous() } else { dest };
                let request = worker.isend(dest, pattern(number % TAGS, len.get()));
                operations.push(Operation { request, wanted: None });
            }
            Step::Receive { len, tag: number } => {
                let wanted = number.map(tag);
                let request = worker.irecv(Pattern::new(Some(other), wanted), vec![0; len.get()]);
                operations.push(Operation { request, wanted: Some(wanted) });
            }
            Step::Claim(len) => {
                if let (Ok(message), Some(len)) =
                    (worker.mprobe((other, pml::Any), Deadline::Now), len)
                {
                    let wanted = Some(Some(message.status().tag));
                    operations
                        .push(Operation { request: message.irecv(vec![0; len.get()]), wanted });
                }
            }
            Step::Cancel(number) => _ = nth(number).map(|at| operations[at].request.cancel()),
            Step::Retract(number) => _ = nth(number).map(|at| operations[at].request.retract()),
            Step::Expedite(number) => _ = nth(number).map(|at| operations[at].request.expedite()),
            Step::Drop(number) => _ = nth(number).map(|at| operations.remove(at)),
            Step::Progress => _ = worker.progress(),
            Step::Settle => settle(&workers),
            Step::Doom(fate) => {
                is_honest &= matches!(fate, Fate::Intact);
                plan(me).fates.push_back(fate);
            }
            Step::Replay { reflected, age, edits } => {
                let source = plan(me ^ usize::from(reflected));
                let old = source.history.iter().rev().cycle().nth(age.into());
                let packet = old.map(|(kind, bytes)| (*kind, edited(bytes, &edits)));
                drop(source);
                is_honest = false;
                plan(me).forged.extend(packet);
            }
            Step::Invent { kind, words, edit } => {
                let bytes: Vec<u8> = words.into_iter().flat_map(|word| [word, 0, 0, 0]).collect();
                is_honest = false;
                plan(me).forged.push_back((Kind(kind % 16), edited(&bytes, edit.as_slice())));
            }
        }
    }
    settle(&workers);
    if is_honest {
        let failed = workers.iter().map(|it| it.snapshot().unwrap().total("pml_failed_peers"));
        assert!(failed.eq([Some(0); 3]), "an honest peer was cut off");
    }
    exchange(&workers, 2, 0, 30_000);

    plan(0).is_cut = true;
    settle(&workers);
    for (operations, other) in operations.into_iter().zip([Rank(1), Rank(0)]) {
        operations.into_iter().for_each(|operation| check(operation, other, is_honest));
    }
    // Dropping the workers closes them, which must not hang.
});
