//! The negotiation alone: every interleaving of two sides, and the spacing of retries.

use std::collections::{BTreeSet, HashSet};

use btl::{HostId, Peer};
use cuda_ipc::negotiation::{DeviceId, Negotiator, Offer, Opened, Refusal};

const ATTEMPTS: u8 = 2;
const OTHER: Peer = Peer(0);

/// What stays fixed during one exploration.
#[derive(Debug, Clone, Copy)]
struct Scenario {
    same_host: bool,
    /// Side 1 has IPC turned off.
    unwilling: bool,
    /// Bit n: GPU n of side 1 and the one GPU of side 0 reach each other.
    reach: u8,
    gpus: usize,
    /// How many device buffers each side sends.
    buffers: [u8; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Message {
    Offer([u8; Offer::LEN]),
    Answer([u8; Offer::LEN], Option<[u8; 2]>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Party {
    negotiator: Negotiator,
    uses_cuda: bool,
    unsent: u8,
    by_ipc: u8,
    staged: u8,
    /// Kept sorted: any of them may be delivered next.
    inbox: Vec<Message>,
    /// The pairs of GPUs that failed to open here.
    failed: BTreeSet<(DeviceId, DeviceId)>,
    /// Whether an offer has shown that the other side uses CUDA, with no stale news since.
    heard_offer: bool,
}

type World = [Party; 2];

fn device(side: usize, number: usize) -> DeviceId {
    DeviceId([(side * 8 + number) as u8; 16])
}

impl Scenario {
    fn gpus(&self, side: usize) -> usize {
        [1, self.gpus][side]
    }

    fn reaches(&self, one: DeviceId, other: DeviceId) -> bool {
        self.reach >> (one.0[0].max(other.0[0]) - 8) & 1 == 1
    }

    fn start(&self) -> World {
        [0, 1].map(|side| Party {
            negotiator: Negotiator::new(HostId([side * u8::from(!self.same_host); 16]), ATTEMPTS),
            uses_cuda: false,
            unsent: self.buffers[usize::from(side)],
            by_ipc: 0,
            staged: 0,
            inbox: Vec::new(),
            failed: BTreeSet::new(),
            heard_offer: false,
        })
    }

    /// Every world that one step of `side` can lead to.
    fn steps(&self, world: &World, side: usize) -> Vec<World> {
        let mut next = Vec::new();
        let mut step = |act: &dyn Fn(&mut Party) -> Option<Message>| {
            let mut world = world.clone();
            let said = act(&mut world[side]);
            world[1 - side].inbox.extend(said);
            world[1 - side].inbox.sort();
            next.push(world);
        };
        let me = &world[side];
        if !me.uses_cuda {
            step(&|me| {
                me.uses_cuda = true;
                None
            });
        }
        for gpu in (0..self.gpus(side)).map(|number| device(side, number)) {
            if me.uses_cuda && me.unsent > 0 {
                step(&|me| self.send(me, side, gpu));
            }
            for at in 0..me.inbox.len() {
                step(&|me| self.deliver(me, side, gpu, at));
            }
        }
        next
    }

    fn send(&self, me: &mut Party, side: usize, source: DeviceId) -> Option<Message> {
        me.unsent -= 1;
        let willing = !(self.unwilling && side == 1);
        let offer =
            if willing { me.negotiator.offer(OTHER, source) } else { Err(Refusal::Outright) };
        // IPC is withheld only for a reason that is true.
        match offer {
            Ok(offer) => return Some(Message::Offer(offer.to_bytes())),
            Err(Refusal::OtherHost) => assert!(!self.same_host),
            Err(Refusal::Outright) => assert!(self.unwilling),
            Err(Refusal::NotReady) => assert!(!me.heard_offer),
            Err(Refusal::EveryDevice) => {
                assert!(
                    (0..self.gpus(1 - side)).all(|at| !self.reaches(source, device(1 - side, at)))
                );
            }
            Err(other) => panic!("{other:?} was remembered by the sender"),
        }
        me.staged += 1;
        None
    }

    fn deliver(&self, me: &mut Party, side: usize, target: DeviceId, at: usize) -> Option<Message> {
        let parse = |bytes: [u8; Offer::LEN]| Offer::parse(&bytes).unwrap().0;
        match me.inbox.remove(at) {
            Message::Offer(bytes) => {
                let answer = self.answer(me, side, target, &parse(bytes));
                let possible = self.same_host && !self.unwilling && me.uses_cuda;
                assert_eq!(answer.is_ok(), possible && self.reaches(parse(bytes).source(), target));
                return Some(Message::Answer(bytes, answer.err().map(Refusal::to_bytes)));
            }
            Message::Answer(_, None) => {
                me.negotiator.accepted(OTHER);
                me.by_ipc += 1;
            }
            Message::Answer(bytes, Some(note)) => {
                me.negotiator.refused(OTHER, &parse(bytes), Refusal::parse(&note));
                me.staged += 1;
            }
        }
        None
    }

    fn answer(
        &self,
        me: &mut Party,
        side: usize,
        target: DeviceId,
        offer: &Offer,
    ) -> Result<(), Refusal> {
        if self.unwilling && side == 1 {
            return Err(Refusal::Outright);
        }
        me.heard_offer = true;
        me.negotiator.consider(OTHER, offer, me.uses_cuda.then_some(target))?;
        let reaches = self.reaches(offer.source(), target);
        assert!(reaches || me.failed.insert((offer.source(), target)), "a pair was tried twice");
        let outcome = if reaches { Opened::Mapped } else { Opened::Unreachable };
        let answer = me.negotiator.opened(OTHER, offer, target, outcome, self.gpus(side));
        assert_eq!(me.negotiator.reaches(OTHER, offer.source(), target), Some(reaches));
        answer
    }

    /// Visits every reachable world, and returns the numbers of buffers that can end up using IPC.
    fn explore(&self) -> BTreeSet<u8> {
        let (mut seen, mut open) = (HashSet::new(), vec![self.start()]);
        let mut endings = BTreeSet::new();
        while let Some(world) = open.pop() {
            let next = [self.steps(&world, 0), self.steps(&world, 1)].concat();
            if next.is_empty() {
                let finished = world.each_ref().map(|party| party.by_ipc + party.staged);
                assert_eq!(finished, self.buffers, "a transfer never completed in {self:?}");
                endings.insert(world[0].by_ipc + world[1].by_ipc);
            }
            open.extend(next.into_iter().filter(|world| seen.insert(world.clone())));
        }
        endings
    }
}

#[test]
fn every_interleaving_completes_every_transfer_by_a_route_that_exists() {
    let plain = Scenario { same_host: true, unwilling: false, reach: 1, gpus: 1, buffers: [3, 3] };
    // Whoever initialises CUDA first can find the other not ready. The second never can.
    assert_eq!(plain.explore(), (3..=6).collect());
    assert_eq!(Scenario { buffers: [5, 0], ..plain }.explore(), (0..=5).collect());
    let two_gpus = Scenario { gpus: 2, buffers: [2, 2], ..plain };
    assert_eq!(two_gpus.explore(), (0..=4).collect());

    let without_ipc = [
        Scenario { reach: 0, ..plain },
        Scenario { reach: 0, ..two_gpus },
        Scenario { same_host: false, ..plain },
        Scenario { unwilling: true, ..plain },
    ];
    for scenario in without_ipc {
        assert_eq!(scenario.explore(), [0].into(), "{scenario:?}");
    }
}

#[test]
fn a_peer_that_is_never_ready_is_asked_a_bounded_number_of_times_until_it_offers() {
    let (host, gpu) = (HostId([0; 16]), device(0, 0));
    let mut negotiator = Negotiator::new(host, 6);
    let mut ask = |_: &u32| {
        let Ok(offer) = negotiator.offer(OTHER, gpu) else { return false };
        // A whole window of refused offers is one attempt.
        (0..64).for_each(|_| negotiator.refused(OTHER, &offer, Refusal::NotReady));
        true
    };
    assert_eq!((0..10_000).filter(&mut ask).collect::<Vec<_>>(), [0, 1, 3, 7, 15, 31]);
    assert!(negotiator.offer(Peer(1), gpu).is_ok());

    let theirs = Negotiator::new(host, 6).offer(OTHER, device(1, 0)).unwrap();
    negotiator.consider(OTHER, &theirs, Some(gpu)).unwrap();
    assert!(negotiator.offer(OTHER, gpu).is_ok());
}

#[test]
fn another_version_is_refused_outright_and_silence_counts_as_not_ready() {
    let offer = Negotiator::new(HostId([3; 16]), 1).offer(OTHER, device(1, 1)).unwrap();
    let mut bytes = [&offer.to_bytes()[..], b"rest"].concat();
    assert_eq!(Offer::parse(&bytes), Ok((offer, &b"rest"[..])));
    bytes[0] += 1;
    assert_eq!(Offer::parse(&bytes), Err(Refusal::Outright));
    assert_eq!(Refusal::parse(&[9, 1]), Refusal::Outright);
    assert_eq!(Refusal::parse(&[]), Refusal::NotReady);
}
