//! The same for intergroups.

use super::*;

/// The two sides have ranks `0..low` and `low..case.size` of the job. `case.root` is such a rank.
struct Sides {
    case: Case,
    low: usize,
}

impl Sides {
    /// The side that `rank` is on, and the other.
    fn of(&self, rank: usize) -> (Range<usize>, Range<usize>) {
        let (low, high) = (0..self.low, self.low..self.case.size);
        if rank < self.low { (low, high) } else { (high, low) }
    }

    fn call(&self, me: usize) -> Call {
        let (case, (ours, theirs)) = (&self.case, self.of(me));
        let (root, own, none) = (case.root, case.block(me, 0), || (Vec::new(), Vec::new()));
        let alone = |block| (block, Vec::new());
        let to_each = || case.join(theirs.clone().map(|to| case.block(me, to)));
        let from_each = |to| case.join(theirs.clone().map(|from| case.block(from, to)));
        let total = || case.reduced(theirs.clone(), 0).unwrap();
        let ((input, sent), (expected, received)) = match case.kind {
            Kind::Barrier => (none(), none()),
            kind if kind.is_rooted() && ours.contains(&root) && me != root => (none(), none()),
            Kind::Broadcast => (none(), alone(case.block(root, 0))),
            Kind::Reduce if me == root => (none(), alone(total())),
            Kind::Gather if me == root => (none(), from_each(0)),
            Kind::Reduce | Kind::Gather => (alone(own), none()),
            Kind::Scatter if me == root => (to_each(), none()),
            Kind::Scatter => (none(), alone(case.block(root, me))),
            Kind::AllGather => (alone(own), from_each(0)),
            Kind::AllToAll => (to_each(), from_each(me)),
            Kind::AllReduce => (alone(own), alone(total())),
            // Each side divides the other's total as evenly as it can.
            _ => {
                let start = |rank: usize| (rank - ours.start) * own.len() / ours.len();
                let blocks = ours.clone().map(|rank| start(rank)..start(rank + 1)).collect();
                let part = total()[start(me)..start(me + 1)].to_vec();
                ((own, blocks), alone(part))
            }
        };
        Call { input, sent, received, expected }
    }

    fn start<'w>(&self, group: &mut Group<&'w Worker>, abstains: bool) -> Poller<'w> {
        let (me, case) = (group.holder().rank().0 as usize, self.case.clone());
        let Call { input, sent, received, expected } = self.call(me);
        let has_data = case.kind == Kind::Broadcast && me == case.root;
        let output = if has_data { expected.clone() } else { vec![BLANK; expected.len()] };
        let root = Rank(group.members().position(Rank(case.root as u32)).unwrap() as u32);
        let (sent, received) = (&Blocks::ranges(sent), &Blocks::ranges(received));
        let op: &'static dyn Operator<Element> =
            if case.commutes { &Commutative(add) } else { &InOrder(compose) };
        macro_rules! start {
            ($collective:expr) => {{
                let collective = if abstains { $collective.abstain(5) } else { $collective };
                poller(group.start(collective).unwrap(), move |it| {
                    assert_eq!(it.output, expected, "rank {me} of {case:?}")
                })
            }};
        }
        match (case.kind, case.is_varying) {
            (Kind::Barrier, _) => poller(group.start(barrier()).unwrap(), drop),
            (Kind::Broadcast, _) => start!(broadcast(output, root)),
            (Kind::Reduce, _) => start!(reduce(input, output, op, root)),
            (Kind::AllReduce, _) => start!(all_reduce(input, output, op)),
            (Kind::Gather, false) => start!(gather(input, output, root)),
            (Kind::Gather, true) => start!(gather_varying(input, output, received, root)),
            (Kind::Scatter, false) => start!(scatter(input, output, root)),
            (Kind::Scatter, true) => start!(scatter_varying(input, sent, output, root)),
            (Kind::AllGather, false) => start!(all_gather(input, output)),
            (Kind::AllGather, true) => start!(all_gather_varying(input, output, received)),
            (Kind::AllToAll, false) => start!(all_to_all(input, output)),
            (Kind::AllToAll, true) => start!(all_to_all_varying(input, sent, output, received)),
            _ => start!(reduce_scatter_varying(input, sent, output, op)),
        }
    }

    /// Whether the result of rank `me` cannot be had without the data of `other`.
    fn depends(&self, me: usize, other: usize) -> bool {
        self.of(me).1.contains(&other) && self.case.depends(me, other)
    }
}

#[test]
fn each_side_gets_the_others_data_or_hears_of_a_rank_that_abstains() {
    use Kind::*;
    for (low, high) in [(1, 1), (1, 6), (2, 3), (5, 5), (9, 4), (7, 13)] {
        let (size, mut random) = (low + high, Rng::with_seed(low as u64));
        let workers = job(size);
        let mut groups = Vec::from_iter(workers.iter().enumerate().map(|(me, worker)| {
            let (first, own) = if me < low { (0, low) } else { (low, high) };
            let ranks = RankMap::new((first..first + size).map(|it| Rank((it % size) as u32)));
            let contexts = worker.reserve_well_known_contexts(9).unwrap();
            let mut group = Group::predefined(worker, &ranks, contexts).unwrap();
            group.pretend(&Vec::from_iter((0..own).map(|rank| rank % 3)), &Limits::TINY);
            group
        }));
        let kinds = [Barrier, Broadcast, Reduce, AllReduce, ReduceScatter, Gather, Scatter];
        for kind in [&kinds[..], &[AllGather, AllToAll]].concat().repeat(8) {
            let counts = tiny_counts(if kind == ReduceScatter { Reduce } else { kind });
            let mut case = Case::random(&mut random, kind, size, counts);
            case.is_varying &= kind != ReduceScatter;
            let (sides, culprit) = (Sides { case, low }, random.usize(..size));
            let mut run = |culprit| {
                let start = |(me, group)| sides.start(group, Some(me) == culprit);
                finish(&workers, groups.iter_mut().enumerate().map(start).collect())
            };
            for (me, outcome) in run(Some(culprit)).into_iter().enumerate() {
                let blame = outcome.err().map(|it| (it.rank().0 as usize, it.cause()));
                let is_right = blame
                    .map_or(!sides.depends(me, culprit), |it| it == (culprit, Cause::Abstained(5)));
                assert!(is_right, "rank {me} got {blame:?} in {:?}", sides.case);
            }
            // As many as there are lanes, so that one follows in the same.
            (0..4).flat_map(|_| run(None)).for_each(Result::unwrap);
        }
        std::mem::forget(groups);
    }
}
