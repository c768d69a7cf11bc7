//! Every collective against a serial oracle, for 1 to 33 ranks on real workers in one thread.
//!
//! The limits are made tiny and the hosts made up, so that little data reaches every algorithm.

mod across;

use std::ops::Range;

use btl::local::{Config, Network};
use convertor::View;
use fastrand::Rng;
use pml::{Builder, Rank, Worker};

use crate::op::{Commutative, InOrder, Operator};
use crate::schedule::{Kind, Limits};
use crate::*;

/// Its length divides no fragment's, so that transports cut through elements.
type Element = [u32; 3];
/// Every element of the vector, or every other. `None` is in place.
type Buffer = Option<View<Vec<Element>>>;

/// What an output holds before, and in its gaps after.
const BLANK: Element = [7; 3];

fn add(a: Element, b: Element) -> Element {
    [0, 1, 2].map(|at| a[at].wrapping_add(b[at]))
}

/// Composes two affine maps, which is associative and does not commute.
fn compose(a: Element, b: Element) -> Element {
    [a[0].wrapping_mul(b[0]), a[1].wrapping_mul(b[0]).wrapping_add(b[1]), a[2] ^ b[2]]
}

/// One collective, as all ranks see it.
#[derive(Debug, Clone)]
struct Case {
    kind: Kind,
    size: usize,
    root: usize,
    /// The elements in the vector or in a block. With `is_varying`, the most.
    count: usize,
    is_varying: bool,
    in_place: bool,
    commutes: bool,
    seed: u64,
}

/// One rank's arguments, and what its output must become.
#[derive(Default)]
struct Call {
    input: Vec<Element>,
    sent: Vec<Range<usize>>,
    received: Vec<Range<usize>>,
    expected: Vec<Element>,
}

impl Case {
    fn random(random: &mut Rng, kind: Kind, size: usize, counts: &[usize]) -> Self {
        use Kind::*;
        let has_blocks =
            matches!(kind, ReduceScatter | Gather | Scatter | AllGather | AllToAll | Neighbours);
        Self {
            kind,
            size,
            root: random.usize(..size),
            count: counts[random.usize(..counts.len())],
            is_varying: has_blocks && random.bool(),
            in_place: kind != Neighbours && random.bool(),
            commutes: random.bool(),
            seed: random.u64(..),
        }
    }

    fn random_for(&self, from: usize, to: usize) -> Rng {
        Rng::with_seed(self.seed ^ ((from * 64 + to) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// What rank `from` has for rank `to`. The lengths are symmetric, as a swap in place needs.
    fn block(&self, from: usize, to: usize) -> Vec<Element> {
        let (a, b) =
            if self.kind == Kind::ReduceScatter { (to, to) } else { (from.min(to), from.max(to)) };
        let count =
            if self.is_varying { self.random_for(a, b).usize(..=self.count) } else { self.count };
        let mut random = self.random_for(from, to);
        Vec::from_iter((0..count).map(|_| [random.u32(..) | 1, random.u32(..), random.u32(..)]))
    }

    /// The blocks for rank `to` of the ranks in `from`, combined in order.
    fn reduced(&self, from: Range<usize>, to: usize) -> Option<Vec<Element>> {
        let combine = if self.commutes { add } else { compose };
        let both = |a: Vec<_>, b| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect();
        from.map(|from| self.block(from, to)).reduce(both)
    }

    /// Lays blocks out: backward and with gaps if they vary and that is allowed.
    fn join(
        &self,
        blocks: impl Iterator<Item = Vec<Element>>,
    ) -> (Vec<Element>, Vec<Range<usize>>) {
        let (mut blocks, mut all) = (Vec::from_iter(blocks), Vec::new());
        let is_loose = self.is_varying && self.kind != Kind::ReduceScatter;
        if is_loose {
            blocks.reverse();
        }
        let mut ranges = Vec::from_iter(blocks.into_iter().map(|block| {
            all.extend(is_loose.then_some(BLANK));
            all.extend(&block);
            all.len() - block.len()..all.len()
        }));
        if is_loose {
            ranges.reverse();
        }
        (all, ranges)
    }

    /// The ranks one, one and three ahead, or as far behind, which in a small group repeat.
    fn neighbours(&self, me: usize, are_ahead: bool) -> impl Iterator<Item = usize> {
        [1, 3, 1].into_iter().map(move |far| {
            (if are_ahead { me + far } else { me + 3 * self.size - far }) % self.size
        })
    }

    fn call(&self, me: usize) -> Call {
        let (size, root, own) = (self.size, self.root, self.block(me, 0));
        let vector = |input, expected: Option<_>| Call {
            input,
            expected: expected.unwrap_or_default(),
            ..Call::default()
        };
        let blocks = |(input, sent), (expected, received)| Call { input, sent, received, expected };
        let alone = |block| (block, Vec::new());
        let to_each = || self.join((0..size).map(|to| self.block(me, to)));
        let from_each = |to| self.join((0..size).map(|from| self.block(from, to)));
        match self.kind {
            Kind::Barrier => Call::default(),
            Kind::Broadcast => vector(own, Some(self.block(root, 0))),
            Kind::Reduce => vector(own, self.reduced(0..size, 0).filter(|_| me == root)),
            Kind::AllReduce => vector(own, self.reduced(0..size, 0)),
            Kind::Scan => vector(own, self.reduced(0..me + 1, 0)),
            Kind::ExclusiveScan => {
                let untouched = if self.in_place { own.clone() } else { vec![BLANK; own.len()] };
                vector(own, self.reduced(0..me, 0).or(Some(untouched)))
            }
            Kind::ReduceScatter => blocks(to_each(), alone(self.reduced(0..size, me).unwrap())),
            Kind::Gather if me != root => vector(own, None),
            Kind::Gather | Kind::AllGather => blocks(alone(own), from_each(0)),
            Kind::Scatter if me != root => vector(Vec::new(), Some(self.block(root, me))),
            Kind::Scatter => blocks(to_each(), alone(self.block(me, me))),
            Kind::AllToAll => blocks(to_each(), from_each(me)),
            Kind::Neighbours => blocks(
                self.join(self.neighbours(me, true).map(|to| self.block(me, to))),
                self.join(self.neighbours(me, false).map(|from| self.block(from, me))),
            ),
        }
    }

    /// Starts rank `me`'s part. What this returns says whether it is over, and then how it went. If
    /// it went well, the output has been checked.
    fn start<'w>(&self, group: &mut Group<&'w Worker>, abstains: bool) -> Poller<'w> {
        let (me, kind) = (group.rank().0 as usize, self.kind);
        let Call { input, sent, received, mut expected } = self.call(me);
        let is_rooted = matches!(kind, Kind::Gather | Kind::Scatter);
        let in_place = kind == Kind::Broadcast || self.in_place && (!is_rooted || me == self.root);
        let mut output = vec![BLANK; expected.len()];
        match kind {
            _ if !in_place => {}
            Kind::Scatter => expected.clear(),
            Kind::Gather | Kind::AllGather => output[received[me].clone()].copy_from_slice(&input),
            _ => output = input.clone(),
        }
        let step = 1 + usize::from(self.random_for(me, 63).u8(..4) == 0);
        let buffer = |elements: Vec<Element>| -> Buffer {
            let spread =
                elements.iter().flat_map(|&it| [it, BLANK].into_iter().take(step)).collect();
            Some(View::strided(spread, 0..1, step, elements.len()).unwrap())
        };
        let input = buffer(input).filter(|_| !in_place || kind == Kind::Scatter);
        let output = buffer(output).filter(|_| !in_place || kind != Kind::Scatter);

        let (sent, received) = (&Blocks::ranges(sent), &Blocks::ranges(received));
        let list = |are_ahead| self.neighbours(me, are_ahead).map(|it| Rank(it as u32));
        let (root, near) = (Rank(self.root as u32), &Neighbours::new(list(false), list(true)));
        let op: &'static dyn Operator<Element> =
            if self.commutes { &Commutative(add) } else { &InOrder(compose) };
        let case = self.clone();
        let check = move |output: Buffer| {
            let output = output.map_or(Vec::new(), View::into_inner);
            let (data, gaps): (Vec<_>, Vec<_>) =
                output.iter().enumerate().partition(|(at, _)| at % step == 0);
            assert!(
                data.iter().map(|it| it.1).take(expected.len()).eq(&expected),
                "rank {me} of {case:?}"
            );
            assert!(gaps.iter().all(|it| *it.1 == BLANK), "rank {me} of {case:?} wrote a gap");
        };
        macro_rules! start {
            ($collective:expr) => {{
                let collective = if abstains { $collective.abstain(5) } else { $collective };
                poller(group.start(collective).unwrap(), move |it| check(it.output))
            }};
        }
        match (kind, self.is_varying) {
            (Kind::Barrier, _) => poller(group.start(barrier()).unwrap(), drop),
            (Kind::Broadcast, _) => start!(broadcast(output, root)),
            (Kind::Reduce, _) => start!(reduce(input, output, op, root)),
            (Kind::AllReduce, _) => start!(all_reduce(input, output, op)),
            (Kind::Scan, _) => start!(scan(input, output, op)),
            (Kind::ExclusiveScan, _) => start!(exclusive_scan(input, output, op)),
            (Kind::ReduceScatter, false) => start!(reduce_scatter(input, output, op)),
            (Kind::ReduceScatter, true) => start!(reduce_scatter_varying(input, sent, output, op)),
            (Kind::Gather, false) => start!(gather(input, output, root)),
            (Kind::Gather, true) => start!(gather_varying(input, output, received, root)),
            (Kind::Scatter, false) => start!(scatter(input, output, root)),
            (Kind::Scatter, true) => start!(scatter_varying(input, sent, output, root)),
            (Kind::AllGather, false) => start!(all_gather(input, output)),
            (Kind::AllGather, true) => start!(all_gather_varying(input, output, received)),
            (Kind::AllToAll, false) => start!(all_to_all(input, output)),
            (Kind::AllToAll, true) => start!(all_to_all_varying(input, sent, output, received)),
            (Kind::Neighbours, false) => start!(neighbour_exchange(input, output, near)),
            (Kind::Neighbours, true) => {
                start!(neighbour_exchange_varying(input, sent, output, received, near))
            }
        }
    }

    /// Whether the result of rank `me` cannot be had without the data of `other`.
    fn depends(&self, me: usize, other: usize) -> bool {
        match self.kind {
            Kind::Barrier => false,
            _ if me == other => true,
            Kind::Broadcast | Kind::Scatter => other == self.root,
            Kind::Reduce | Kind::Gather => me == self.root,
            Kind::Scan | Kind::ExclusiveScan => other < me,
            Kind::Neighbours => self.neighbours(me, false).any(|it| it == other),
            _ => true,
        }
    }
}

type Poller<'w> = Box<dyn FnMut() -> Option<Result<()>> + 'w>;

fn poller<'w, C: 'w>(request: Request<&'w Worker, C>, check: impl FnOnce(C) + 'w) -> Poller<'w> {
    let mut pending = Some((request, check));
    Box::new(move || {
        let (request, check) = pending.take_if(|(request, _)| request.test())?;
        Some(request.wait().map(|done| check(done.into_inner())).map_err(Error::from))
    })
}

/// Lets the workers take turns until every poller has an outcome.
fn finish(workers: &[Worker], mut pollers: Vec<Poller<'_>>) -> Vec<Result<()>> {
    let (_watchdog, mut outcomes) = (testkit::watchdog(), vec![None; pollers.len()]);
    while outcomes.contains(&None) {
        // Arming is what makes a worker look at transports that it has not used yet.
        workers.iter().for_each(|worker| _ = worker.arm());
        for (outcome, poll) in outcomes.iter_mut().zip(&mut pollers).filter(|it| it.0.is_none()) {
            *outcome = poll();
        }
    }
    outcomes.into_iter().flatten().collect()
}

fn job(size: usize) -> Vec<Worker> {
    let network = Network::new(Config::default()).unwrap();
    let open = |rank| {
        let (builder, network) = (Builder::default().set("btl", "self").unwrap(), network.clone());
        let builder = builder.set("cuda", "off").unwrap().transport(move |it| network.open(it));
        builder.open(Rank(rank), size as u32).unwrap()
    };
    let opened = Vec::from_iter((0..size as u32).map(open));
    let addresses = Vec::from_iter(opened.iter().map(|it| it.address().to_vec()));
    opened.into_iter().map(|it| it.connect(addresses.clone()).unwrap()).collect()
}

/// Calls `body` for each kind of collective, twice, each time on new hosts.
fn for_each_kind(
    size: usize,
    limits: &'static Limits,
    mut body: impl FnMut(&mut Rng, Kind, &[Worker], &mut [Group<&Worker>]),
) {
    use Kind::*;
    let (workers, mut random) = (job(size), Rng::with_seed(size as u64));
    let everyone = RankMap::new((0..size as u32).map(Rank));
    let group = |worker| {
        Group::predefined(
            worker,
            &everyone,
            Worker::reserve_well_known_contexts(worker, 9).unwrap(),
        )
    };
    let mut groups: Vec<Group<&Worker>> = workers.iter().map(|it| group(it).unwrap()).collect();
    let kinds = [Barrier, Broadcast, Reduce, AllReduce, ReduceScatter, Scan, ExclusiveScan];
    for kind in [&kinds[..], &[Gather, Scatter, AllGather, AllToAll, Neighbours]].concat().repeat(2)
    {
        let count = if random.bool() { 1 } else { random.usize(1..=size) };
        let mut hosts = Vec::from_iter((0..size).map(|_| random.usize(..count)));
        if random.bool() {
            hosts.sort_unstable();
        }
        groups.iter_mut().for_each(|group| group.pretend(&hosts, limits));
        body(&mut random, kind, &workers, &mut groups);
    }
    for worker in &workers {
        let left = worker.snapshot().unwrap().get("pml_unexpected").unwrap().values[0];
        assert_eq!(left, 0, "messages were left behind");
    }
    // Dropping one tells the others of its failures, and nothing here would take turns at closing.
    std::mem::forget(groups);
}

fn tiny_counts(kind: Kind) -> &'static [usize] {
    match kind {
        Kind::Broadcast | Kind::Reduce | Kind::AllReduce => &[0, 1, 2, 3, 7, 50, 131],
        _ => &[0, 1, 1, 2, 3, 7, 11],
    }
}

fn start_all<'w>(case: &Case, groups: &mut [Group<&'w Worker>]) -> Vec<Poller<'w>> {
    groups.iter_mut().map(|group| case.start(group, false)).collect()
}

#[test]
fn every_collective_gives_the_serial_result_with_six_under_way() {
    for size in 1..=33 {
        for_each_kind(size, &Limits::TINY, |random, kind, workers, groups| {
            let cases = (0..6).map(|_| Case::random(random, kind, size, tiny_counts(kind)));
            let pollers = cases.flat_map(|case| start_all(&case, groups)).collect();
            finish(workers, pollers).into_iter().for_each(Result::unwrap);
        });
    }
}

#[test]
fn so_does_long_data_at_the_real_limits() {
    for size in [2, 3, 4, 9] {
        for_each_kind(size, &Limits::DEFAULT, |random, kind, workers, groups| {
            let has_blocks = tiny_counts(kind).last() < Some(&50) && size > 4;
            let case =
                Case::random(random, kind, size, if has_blocks { &[3_000] } else { &[25_000] });
            finish(workers, start_all(&case, groups)).into_iter().for_each(Result::unwrap);
        });
    }
}

/// Rank `culprit` makes its call of `flawed`, and the others of `case`. A good call follows.
fn with_a_flaw(
    (case, flawed): (&Case, &Case),
    (culprit, abstains): (usize, bool),
    workers: &[Worker],
    groups: &mut [Group<&Worker>],
) -> Vec<Result<()>> {
    let start = |(me, group)| {
        if me == culprit { flawed.start(group, abstains) } else { case.start(group, false) }
    };
    let pollers = groups.iter_mut().enumerate().map(start).collect();
    let outcomes = finish(workers, pollers);
    // As many as there are lanes, so that one follows in the same.
    let pollers = (0..4).flat_map(|_| start_all(case, groups)).collect();
    finish(workers, pollers).into_iter().for_each(Result::unwrap);
    assert!(
        outcomes
            .iter()
            .all(|it| it.as_ref().is_ok() || it.as_ref().is_err_and(|it| !it.is_revoked()))
    );
    outcomes
}

#[test]
fn a_rank_that_abstains_fails_those_that_need_it_and_no_later_call() {
    for size in (1..=12).chain([17, 33]) {
        for_each_kind(size, &Limits::TINY, |random, kind, workers, groups| {
            let (case, culprit) =
                (Case::random(random, kind, size, tiny_counts(kind)), random.usize(..size));
            for (me, outcome) in
                with_a_flaw((&case, &case), (culprit, true), workers, groups).iter().enumerate()
            {
                let blame = outcome.as_ref().err().map(|it| (it.rank().0 as usize, it.cause()));
                let is_right = blame
                    .map_or(!case.depends(me, culprit), |it| it == (culprit, Cause::Abstained(5)));
                assert!(is_right, "rank {me} got {outcome:?} in {case:?}");
            }
        });
    }
}

#[test]
fn counts_that_disagree_fail_those_that_need_them_and_no_later_call() {
    for size in (2..=12).chain([17, 33]) {
        for_each_kind(size, &Limits::TINY, |random, kind, workers, groups| {
            let case =
                Case { is_varying: false, ..Case::random(random, kind, size, tiny_counts(kind)) };
            let others = tiny_counts(kind).iter().copied().filter(|&it| it != case.count);
            let flawed =
                Case { count: random.choice(Vec::from_iter(others)).unwrap(), ..case.clone() };
            let culprit = random.usize(..size);
            for (me, outcome) in
                with_a_flaw((&case, &flawed), (culprit, false), workers, groups).iter().enumerate()
            {
                let mixes = |other| {
                    other != me && (me == culprit || other == culprit) && case.depends(me, other)
                };
                assert!(
                    outcome.is_err() || !(0..size).any(mixes),
                    "rank {me} succeeded in {case:?}"
                );
            }
        });
    }
}
