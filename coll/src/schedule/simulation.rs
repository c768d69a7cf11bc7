//! Runs every rank's schedule with no data and no worker, to count rounds and bytes.
//!
//! A send here ends only when its receive is posted, so a schedule that relies on buffering hangs.

use std::collections::{HashMap, VecDeque};

use super::*;

const KINDS: [Kind; 11] = [
    Kind::Barrier,
    Kind::Broadcast,
    Kind::Reduce,
    Kind::AllReduce,
    Kind::ReduceScatter,
    Kind::Scan,
    Kind::ExclusiveScan,
    Kind::Gather,
    Kind::Scatter,
    Kind::AllGather,
    Kind::AllToAll,
];

/// The worst over all ranks.
#[derive(Debug, Default)]
struct Cost {
    /// The longest chain of messages, each sent after the one before has arrived.
    rounds: usize,
    sent: usize,
    received: usize,
    scratch: usize,
    /// The bytes that entered one host.
    crossed: usize,
}

#[derive(Clone, Copy)]
struct Message {
    peer: Peer,
    span: Span,
    /// A send's number among the rank's, and the round in which it arrives.
    number: usize,
    round: usize,
}

struct Rank {
    schedule: Schedule,
    next: usize,
    /// The round that it is in, and the one that it will be in after its next wait.
    round: usize,
    arrived: usize,
    /// The transfers that no wait has covered yet. Staging space is counted as scratch.
    sends: Vec<Message>,
    receives: Vec<Message>,
    /// The numbers of the sends, and how many receives, that have not been matched.
    unmatched_sends: Vec<usize>,
    unmatched_receives: usize,
    started: usize,
    cost: Cost,
}

impl Rank {
    fn locate(&self, span: Span) -> Span {
        let start = self.schedule.pass().scratch + span.start;
        if span.space == Space::Staging {
            Span { space: Space::Scratch, start, ..span }
        } else {
            span
        }
    }

    #[track_caller]
    fn access(&self, span: Span, writes: bool) {
        let span = self.locate(span);
        let overlaps = |it: &Message| {
            let end = (it.span.start + it.span.len).min(span.start + span.len);
            it.span.space == span.space && it.span.start.max(span.start) < end
        };
        assert!(!self.receives.iter().any(overlaps), "{span:?} is being received into");
        assert!(!writes || !self.sends.iter().any(overlaps), "{span:?} is being sent");
        assert!(!writes || span.space != Space::Input || span.len == 0, "the input is written");
    }

    fn wait(&mut self, sends_left: usize) -> bool {
        let is_covered = |number: usize| self.started - number > sends_left;
        let is_over =
            self.unmatched_receives == 0 && !self.unmatched_sends.iter().any(|&it| is_covered(it));
        if is_over {
            self.round = self.arrived;
            self.receives.clear();
            self.sends.retain(|it| !is_covered(it.number));
        }
        is_over
    }
}

/// The sends and the receive that wait on an edge from one rank to another.
#[derive(Default)]
struct Edge(VecDeque<Message>, Option<Message>);

struct Job {
    ranks: Vec<Rank>,
    edges: HashMap<(usize, usize), Edge>,
    runnable: VecDeque<usize>,
    hosts: Vec<usize>,
    crossed: Vec<usize>,
}

impl Job {
    /// Runs a rank until it has to wait, and says whether it has finished.
    fn advance(&mut self, me: usize) -> bool {
        loop {
            let rank = &mut self.ranks[me];
            let Some(&step) = rank.schedule.pass().steps.get(rank.next) else {
                if !rank.schedule.has_more() {
                    return rank.wait(0);
                }
                rank.schedule.next_pass();
                let Pass { scratch, staging, .. } = rank.schedule.pass();
                (rank.next, rank.cost.scratch) = (0, rank.cost.scratch.max(scratch + staging));
                continue;
            };
            match step {
                Step::Wait { sends_left } if !rank.wait(sends_left) => return false,
                Step::Wait { .. } | Step::Agreed => {}
                Step::Copy { from, to } => {
                    [(from, false), (to, true)].into_iter().for_each(|it| rank.access(it.0, it.1))
                }
                Step::Reduce { left, right, into } => {
                    [(left, false), (right, false), (into, true)]
                        .into_iter()
                        .for_each(|it| rank.access(it.0, it.1));
                }
                Step::Send { to, data, .. } => self.send(me, to, data),
                Step::Receive { from, into } => self.receive(me, from, into),
                Step::ReceiveReduce { from, held, into, .. } => {
                    rank.access(held, false);
                    self.receive(me, from, into);
                }
            }
            self.ranks[me].next += 1;
        }
    }

    fn send(&mut self, me: usize, peer: Peer, span: Span) {
        let rank = &mut self.ranks[me];
        rank.access(span, false);
        let message = Message { peer, span, number: rank.started, round: rank.round + 1 };
        rank.sends.push(message);
        rank.unmatched_sends.push(message.number);
        rank.started += 1;
        self.edges.entry((me, peer.rank as usize)).or_default().0.push_back(message);
        self.deliver(me, peer.rank as usize);
    }

    fn receive(&mut self, me: usize, peer: Peer, span: Span) {
        let rank = &mut self.ranks[me];
        rank.access(span, true);
        assert!(
            rank.receives.iter().all(|it| it.peer.rank != peer.rank),
            "two receives from one rank"
        );
        let message = Message { peer, span: rank.locate(span), number: 0, round: 0 };
        rank.receives.push(message);
        rank.unmatched_receives += 1;
        self.edges.entry((peer.rank as usize, me)).or_default().1 = Some(message);
        self.deliver(peer.rank as usize, me);
    }

    fn deliver(&mut self, from: usize, to: usize) {
        let Some(Edge(sends, posted)) = self.edges.get_mut(&(from, to)) else { return };
        let Some(receive) = posted.take_if(|_| !sends.is_empty()) else { return };
        let send = sends.pop_front().unwrap();
        if sends.is_empty() {
            self.edges.remove(&(from, to));
        }
        assert_eq!((send.span.len, send.peer.is_last), (receive.span.len, receive.peer.is_last));
        let sender = &mut self.ranks[from];
        sender.unmatched_sends.retain(|&it| it != send.number);
        sender.cost.sent += send.span.len;
        let receiver = &mut self.ranks[to];
        receiver.unmatched_receives -= 1;
        receiver.cost.received += send.span.len;
        receiver.arrived = receiver.arrived.max(send.round);
        self.crossed[self.hosts[to]] +=
            usize::from(self.hosts[from] != self.hosts[to]) * send.span.len;
        self.runnable.extend([from, to]);
    }
}

/// `len` is the bytes in the vector, or in each block.
fn plan(kind: Kind, len: usize, root: usize) -> Plan {
    let (sent, received) = (Split::Equal(len), Split::Equal(len));
    Plan { len, root, element: 4, sent, received, ..Plan::empty(kind) }
}

fn schedule(
    plan: &Plan,
    me: usize,
    hosts: &[usize],
    known: &Option<std::sync::Arc<Hosts>>,
    limits: &'static Limits,
) -> Schedule {
    Schedule::new(
        plan.clone(),
        Topology {
            remote: 0,
            me,
            size: hosts.len(),
            hosts: known.clone(),
            is_one_host: hosts[0] == 0 && known.is_none() && hosts[hosts.len() - 1] == 0,
            limits,
        },
    )
}

/// `hosts` has each rank's host.
fn simulate(plan: &Plan, hosts: &[usize], limits: &'static Limits) -> Cost {
    let (size, known) = (hosts.len(), Hosts::new(hosts));
    let rank = |me| {
        let (sends, receives, unmatched_sends, cost) = Default::default();
        let schedule = schedule(plan, me, hosts, &known, limits);
        Rank {
            schedule,
            next: 0,
            round: 0,
            arrived: 0,
            sends,
            receives,
            unmatched_sends,
            unmatched_receives: 0,
            started: 0,
            cost,
        }
    };
    let (ranks, runnable) = ((0..size).map(rank).collect(), (0..size).collect());
    let mut job =
        Job { ranks, edges: HashMap::new(), runnable, hosts: hosts.into(), crossed: vec![0; size] };
    while let Some(me) = job.runnable.pop_front() {
        job.advance(me);
    }
    assert!(
        (0..size).all(|me| job.advance(me)) && job.edges.is_empty(),
        "{plan:?} hangs on {hosts:?}"
    );
    let worst = |of: fn(&Rank) -> usize| job.ranks.iter().map(of).max().unwrap();
    Cost {
        rounds: worst(|it| it.round),
        sent: worst(|it| it.cost.sent),
        received: worst(|it| it.cost.received),
        scratch: worst(|it| it.cost.scratch),
        crossed: job.crossed.into_iter().max().unwrap(),
    }
}

fn random_hosts(random: &mut fastrand::Rng, size: usize) -> Vec<usize> {
    let count = random.usize(1..=size);
    let mut hosts = Vec::from_iter((0..size).map(|_| random.usize(..count)));
    if random.bool() {
        hosts.sort_unstable();
    }
    hosts
}

/// The partners that a rank has before any agreement, each with its number of last messages.
fn first_partners(mut schedule: Schedule) -> HashMap<(bool, u32), usize> {
    let mut partners = HashMap::new();
    while schedule.has_more() {
        schedule.next_pass();
        for &step in &schedule.pass().steps {
            let (sends, peer) = match step {
                Step::Send { to, .. } => (true, to),
                Step::Receive { from, .. } | Step::ReceiveReduce { from, .. } => (false, from),
                Step::Agreed => return partners,
                _ => continue,
            };
            *partners.entry((sends, peer.rank)).or_default() += usize::from(peer.is_last);
        }
    }
    partners
}

#[test]
fn every_schedule_ends_without_buffering_and_starts_with_partners_that_no_count_changes() {
    let mut random = fastrand::Rng::with_seed(17);
    for (size, kind) in (1..=33).flat_map(|size| KINDS.map(|kind| (size, kind))) {
        for len in [4, 20, 36, 128, 1000, 2400] {
            let (hosts, root) = (random_hosts(&mut random, size), random.usize(..size));
            let is_swap_or_reduction = !matches!(kind, Kind::Gather | Kind::Scatter);
            let plan = Plan {
                commutes: random.bool(),
                in_place: random.bool() && is_swap_or_reduction,
                is_plain: random.bool(),
                ..plan(kind, len, root)
            };
            simulate(&plan, &hosts, &Limits::TINY);
            let (mut empty, known) = (plan.clone(), Hosts::new(&hosts));
            empty.forget_lengths();
            let partners =
                |plan, me| first_partners(schedule(plan, me, &hosts, &known, &Limits::TINY));
            (0..size)
                .for_each(|me| assert_eq!(partners(&plan, me), partners(&empty, me), "{plan:?}"));
        }
    }
}

const RANKS: usize = 4096;
const LOG: usize = 12;

fn at_scale(kind: Kind, len: usize, size: usize, ranks_per_host: usize) -> Cost {
    let hosts = Vec::from_iter((0..size).map(|rank| rank / ranks_per_host));
    simulate(&plan(kind, len, size / 3), &hosts, &Limits::DEFAULT)
}

#[test]
fn short_data_takes_a_logarithmic_number_of_rounds_at_4096_ranks() {
    let all = RANKS * 4;
    // With the most bytes that a rank may send or receive.
    for (kind, bytes) in [
        (Kind::Barrier, 0),
        (Kind::Broadcast, 2 * 4),
        (Kind::Reduce, 2 * 4),
        (Kind::AllReduce, LOG * 4),
        (Kind::ReduceScatter, LOG * all),
        (Kind::Scan, LOG * 4),
        (Kind::ExclusiveScan, LOG * 4),
        (Kind::Gather, all - 4),
        (Kind::Scatter, all - 4),
        (Kind::AllGather, all - 4),
    ] {
        let cost = at_scale(kind, 4, RANKS, 1);
        assert!(cost.rounds == LOG && cost.sent.max(cost.received) <= bytes, "{kind:?}: {cost:?}");
    }
    // One rank more costs an all-reduce a round at each end.
    assert!(at_scale(Kind::AllReduce, 4, RANKS + 1, 1).rounds <= LOG + 2);
}

#[test]
fn a_short_all_to_all_forwards_half_of_the_blocks_in_each_round_at_4096_ranks() {
    let cost = at_scale(Kind::AllToAll, 4, RANKS, 1);
    assert_eq!((cost.rounds, cost.sent), (LOG, LOG * RANKS / 2 * 4));
}

#[test]
fn long_data_takes_the_least_bytes_and_bounded_scratch_at_4096_ranks() {
    const LEN: usize = 4 << 20;
    let share = |bytes: usize| bytes - bytes / RANKS;
    // With the bytes that the busiest rank sends or receives, and the most rounds.
    for (kind, len, bytes, rounds) in [
        (Kind::Broadcast, LEN, 2 * LEN, LOG),
        (Kind::Reduce, LEN, 2 * LEN, LOG),
        // Two passes of halving and doubling, after the agreement.
        (Kind::AllReduce, LEN, 2 * share(LEN), LOG + 2 * 2 * LOG),
        // Too few segments to fill a pipeline of this length.
        (Kind::Scan, LEN, LOG * LEN, 32 * LOG),
        (Kind::Gather, LEN / RANKS, share(LEN), LOG),
        (Kind::Scatter, LEN / RANKS, share(LEN), LOG),
    ] {
        let cost = at_scale(kind, len, RANKS, 1);
        assert_eq!(cost.sent.max(cost.received), bytes, "{kind:?}");
        assert!(cost.rounds <= rounds && cost.scratch <= 1 << 20, "{kind:?}: {cost:?}");
    }
}

#[test]
fn a_scan_of_enough_segments_sends_each_once() {
    let cost = at_scale(Kind::Scan, 8 << 20, 300, 1);
    assert_eq!((cost.sent, cost.received, cost.rounds), (8 << 20, 8 << 20, 299));
}

/// These send as many messages as there are pairs of ranks. So a job of 300 is run, and of one of
/// 4,096 only a few ranks' sends are counted.
#[test]
fn rings_and_direct_exchanges_send_each_block_once() {
    const SIZE: usize = 300;
    const BLOCK: usize = 64 << 10;
    for (kind, len, phases) in [
        (Kind::AllGather, BLOCK, 1),
        (Kind::ReduceScatter, BLOCK, 1),
        (Kind::AllToAll, BLOCK, 1),
        (Kind::AllReduce, SIZE * BLOCK, 2),
    ] {
        let cost = at_scale(kind, len, SIZE, 1);
        assert_eq!(
            (cost.sent, cost.received),
            (phases * (SIZE - 1) * BLOCK, cost.sent),
            "{kind:?}"
        );
        assert!(
            cost.rounds <= phases * SIZE + 10 && cost.scratch <= 2 * BLOCK,
            "{kind:?}: {cost:?}"
        );

        // A power of two would make the all-reduce halve instead.
        let hosts = Vec::from_iter(0..RANKS + phases - 1);
        let plan = plan(kind, if phases == 1 { BLOCK } else { hosts.len() * BLOCK }, 0);
        for me in [0, 1234, RANKS - 1] {
            let (mut schedule, mut sent) =
                (schedule(&plan, me, &hosts, &None, &Limits::DEFAULT), Vec::new());
            while schedule.has_more() {
                schedule.next_pass();
                sent.extend(schedule.pass().steps.iter().filter_map(|step| match step {
                    Step::Send { data, .. } => Some(data.len).filter(|&len| len > 0),
                    _ => None,
                }));
            }
            assert!(sent == vec![BLOCK; phases * (hosts.len() - 1)], "{kind:?}");
        }
    }
}

#[test]
fn data_enters_each_of_128_hosts_as_if_it_had_one_rank() {
    for (kind, len) in [
        (Kind::Broadcast, 4),
        (Kind::Reduce, 1 << 20),
        (Kind::AllReduce, 4),
        (Kind::AllReduce, 2 << 20),
    ] {
        let (shared, alone) = (at_scale(kind, len, RANKS, 32), at_scale(kind, len, RANKS / 32, 1));
        assert_eq!(shared.crossed, alone.crossed, "{kind:?}");
    }
    assert_eq!(at_scale(Kind::AllGather, 4, RANKS, 32).crossed, (RANKS - 32) * 4);
}
