//! All-gather, and the barrier, which is an all-gather of nothing.
//!
//! Short blocks go up each host's tree, among the leaders by Bruck's algorithm, and down again.
//! Long ones go round a ring, which runs host by host.

use std::ops::Range;

use super::builder::Builder;
use super::topology::{doublings, wrap};
use super::tree::Tree;
use super::{Space, Span, Split};

pub(super) fn barrier(builder: &mut Builder<'_>) {
    spread(builder, |_| Span::EMPTY);
}

pub(super) fn all_gather(builder: &mut Builder<'_>) {
    let (limits, size) = (builder.limits, builder.ranks.size);
    let total = builder.plan.received.total(size);
    if size > 2 && total <= limits.short_gathered_total.min(size * limits.short_gathered_block) {
        bruck(builder, total);
    } else if size <= 2 || !builder.agrees_first(barrier) {
        ring(builder);
    }
}

/// This rank's block, before the operation.
fn own(builder: &Builder<'_>) -> Span {
    match builder.plan.in_place {
        true => builder.output(builder.plan.received.block(builder.ranks.me)),
        false => Span::new(Space::Input, 0..builder.plan.len),
    }
}

/// Works in scratch memory, where the blocks lie in the order of the host's tree.
fn bruck(builder: &mut Builder<'_>, total: usize) {
    let (blocks, size) = (&builder.plan.received, builder.ranks.size);
    let (tree, scratch) = (Tree::of_host(builder.ranks), builder.scratch(total));
    let block = |place| blocks.block(tree.rank(place));
    let start = |end: usize| match blocks {
        Split::Equal(len) => end * len,
        Split::Varying(..) => (0..end).map(|place| block(place).len()).sum(),
    };
    let at = |places: Range<usize>| scratch.part(start(places.start)..start(places.end));
    builder.copy(own(builder), at(tree.places.start..tree.places.start + 1));
    spread(builder, at);
    (0..size).map(block).fold(0, |start, block| {
        let end = start + block.len();
        builder.copy(scratch.part(start..end), builder.output(block));
        end
    });
}

/// Gives every rank all blocks. `at` says where those of some places in the host's tree are.
#[inline]
fn spread(builder: &mut Builder<'_>, at: impl Fn(Range<usize>) -> Span) {
    if builder.ranks.is_flat() {
        return among_leaders(builder, at);
    }
    let tree = Tree::of_host(builder.ranks);
    tree.children.iter().for_each(|child| builder.receive(child.rank, at(child.places.clone())));
    builder.wait();
    match tree.parent {
        Some(parent) => {
            builder.send(parent, at(tree.places.clone()));
            builder.wait();
        }
        None => among_leaders(builder, &at),
    }
    tree.broadcast(builder, at(0..builder.ranks.size));
}

/// Each round doubles the stretch of hosts whose blocks a leader holds.
#[inline]
fn among_leaders(builder: &mut Builder<'_>, at: impl Fn(Range<usize>) -> Span) {
    let (ranks, hosts) = (builder.ranks, builder.ranks.host_count());
    let host = ranks.host_of(ranks.me);
    let leader = |distance| ranks.leader(wrap(host + distance, hosts));
    let place = |distance| ranks.ranks_on(host, distance);
    for held in doublings(hosts) {
        let count = held.min(hosts - held);
        let (outgoing, incoming) = (at(0..place(count)), at(place(held)..place(held + count)));
        builder.exchange((leader(hosts - held), outgoing), (leader(held), incoming));
    }
}

/// Each pass takes one segment of every block round, so that it is passed on while in the cache.
fn ring(builder: &mut Builder<'_>) {
    let (blocks, ranks) = (&builder.plan.received, builder.ranks);
    let segment = builder.segment(blocks.longest(ranks.size), builder.longest_moved());
    let part =
        |distance| Span::new(Space::Output, blocks.block(ranks.behind(distance))).clip(&segment);
    builder.copy(own(builder).clip(&segment), part(0));
    for distance in 1..ranks.size {
        builder.send(ranks.ahead(1), part(distance - 1));
        builder.receive(ranks.behind(1), part(distance));
        builder.wait_leaving(1);
    }
}
