//! All-reduce. Each host reduces to its leader, the leaders combine, and each passes the result
//! down.
//!
//! Either one rank computes an element's result, or all compute it from the same operands in the
//! same order. So every rank gets the same bits.

use std::ops::Range;

use super::builder::Builder;
use super::topology::{doublings, wrap};
use super::tree::Tree;
use super::{Side, Span};

/// The most segments that recursive halving takes at once. More would spare latency in a large
/// group, but take more memory.
const MOST_HALVED_SEGMENTS: usize = 16;

/// How the leaders combine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Algorithm {
    /// Whole vectors are exchanged, in the fewest rounds.
    RecursiveDoubling,
    /// Rabenseifner's: a reduce-scatter by recursive halving, then an all-gather by doubling.
    RecursiveHalving,
    /// A reduce-scatter and an all-gather round a ring, which suits any number of hosts.
    Ring,
}

impl Algorithm {
    pub(super) fn choose(builder: &Builder<'_>, len: usize) -> Self {
        let (hosts, short) = (builder.ranks.host_count(), builder.limits.short_vector);
        if hosts == 1 || len <= short {
            Self::RecursiveDoubling
        } else if builder.plan.commutes && !hosts.is_power_of_two() && len / hosts >= short {
            Self::Ring
        } else {
            Self::RecursiveHalving
        }
    }

    /// The next segment of `len` bytes, unless this pass is spent on agreeing.
    pub(super) fn segment(self, builder: &mut Builder<'_>, len: usize) -> Option<Range<usize>> {
        let segments = match self {
            Self::RecursiveDoubling => 1,
            _ if agrees_first(builder) => return None,
            Self::RecursiveHalving => builder.ranks.host_count().min(MOST_HALVED_SEGMENTS),
            // Its messages are one segment long, but those within a host are a whole pass's.
            Self::Ring if builder.ranks.is_flat() => builder.ranks.size,
            Self::Ring => builder.ranks.host_count().min(4 * MOST_HALVED_SEGMENTS),
        };
        Some(builder.segment(len, segments * builder.limits.segment))
    }

    /// Leaves the result over all ranks' `own` in `result`.
    pub(super) fn build(self, builder: &mut Builder<'_>, own: Span, result: Span) {
        if builder.ranks.is_flat() {
            return self.among_leaders(builder, own, result);
        }
        let tree = Tree::of_host(builder.ranks);
        let sum = tree.reduce(builder, own, result);
        match tree.parent {
            None => self.among_leaders(builder, sum, result),
            Some(_) => builder.wait(),
        }
        tree.broadcast(builder, result);
    }

    fn among_leaders(self, builder: &mut Builder<'_>, mut own: Span, result: Span) {
        let (ranks, hosts) = (builder.ranks, builder.ranks.host_count());
        let host = ranks.host_of(ranks.me);
        if hosts == 1 {
            return builder.copy(own, result);
        }
        if self == Self::Ring {
            return ring(builder, host, own, result);
        }
        // To get down to a power of two, the first few pair off, and the odd one stands for both.
        let size = 1 << hosts.ilog2();
        let pairs = hosts - size;
        let is_paired = host < 2 * pairs;
        if is_paired && host % 2 == 0 {
            builder.send(ranks.leader(host + 1), own);
            builder.wait();
            builder.receive(ranks.leader(host + 1), result);
            return builder.wait();
        }
        if is_paired {
            builder.receive_reduce(ranks.leader(host - 1), Side::Left, own, result);
            builder.wait();
            own = result;
        }
        let cube = Hypercube { size, pairs, node: if is_paired { host / 2 } else { host - pairs } };
        match self {
            Self::RecursiveDoubling => cube.double(builder, own, result),
            _ => cube.halve(builder, 1, own, result),
        }
        if is_paired {
            builder.send(ranks.leader(host - 1), result);
        }
    }
}

pub(super) fn all_reduce(builder: &mut Builder<'_>) {
    let algorithm = Algorithm::choose(builder, builder.plan.len);
    let Some(segment) = algorithm.segment(builder, builder.plan.len) else { return };
    // A program writes its input and reads its result from start to end. Going the other way finds
    // the first in the cache, and leaves the second there.
    let segment = builder.plan.len - segment.end..builder.plan.len - segment.start;
    algorithm.build(builder, builder.input(segment.clone()), builder.output(segment));
}

/// Agrees in the pattern of a short all-reduce.
pub(super) fn agrees_first(builder: &mut Builder<'_>) -> bool {
    builder.agrees_first(|it| Algorithm::RecursiveDoubling.build(it, Span::EMPTY, Span::EMPTY))
}

/// A power of two of the leaders. Nearest neighbours combine first, which keeps operands in order.
struct Hypercube {
    size: usize,
    /// The nodes that stand for two hosts.
    pairs: usize,
    node: usize,
}

impl Hypercube {
    /// The rank across `bit`, and the side that its operands go on.
    fn partner(&self, builder: &Builder<'_>, bit: usize) -> (usize, Side) {
        let node = self.node ^ bit;
        let host = if node < self.pairs { 2 * node + 1 } else { node + self.pairs };
        (builder.ranks.leader(host), if node < self.node { Side::Left } else { Side::Right })
    }

    fn double(&self, builder: &mut Builder<'_>, mut own: Span, result: Span) {
        for bit in doublings(self.size) {
            let (partner, side) = self.partner(builder, bit);
            builder.send(partner, own);
            builder.receive_reduce(partner, side, own, result);
            builder.wait();
            own = result;
        }
    }

    /// Gives half to the partner across `bit`, finishes the other half, and swaps the results.
    fn halve(&self, builder: &mut Builder<'_>, bit: usize, own: Span, result: Span) {
        if bit == self.size {
            return;
        }
        let (partner, side) = self.partner(builder, bit);
        let middle = own.len / builder.plan.element / 2 * builder.plan.element;
        let (given, kept) = side.order(0..middle, middle..own.len);
        let (theirs, ours) = (result.part(given.clone()), result.part(kept.clone()));
        builder.send(partner, own.part(given));
        builder.receive_reduce(partner, side, own.part(kept), ours);
        builder.wait();
        self.halve(builder, 2 * bit, ours, ours);
        builder.exchange((partner, ours), (partner, theirs));
    }
}

fn ring(builder: &mut Builder<'_>, host: usize, own: Span, result: Span) {
    let (ranks, hosts, element) = (builder.ranks, builder.ranks.host_count(), builder.plan.element);
    let behind = |distance| wrap(host + hosts - distance, hosts);
    let (next, previous) = (ranks.leader(behind(hosts - 1)), ranks.leader(behind(1)));
    let start = |chunk| own.len / element * chunk / hosts * element;
    let chunk = |of: Span, distance| of.part(start(behind(distance))..start(behind(distance) + 1));
    for round in 0..hosts - 1 {
        builder.send(next, chunk(if round == 0 { own } else { result }, round));
        builder.receive_reduce(
            previous,
            Side::Left,
            chunk(own, round + 1),
            chunk(result, round + 1),
        );
        builder.wait();
    }
    for round in 0..hosts - 1 {
        let finished = chunk(result, wrap(round + hosts - 1, hosts));
        builder.exchange((next, finished), (previous, chunk(result, round)));
    }
}
