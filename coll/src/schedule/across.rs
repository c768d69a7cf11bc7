//! The collectives of an intergroup, in which each side's data goes to the other.
//!
//! The builder's ranks are this side's. Those of the other side follow them, so its first rank, the
//! **leader**, has this side's size as its number. Trees stay within a side, and a root's own side
//! takes no part, since it need not know which of its ranks that is.

use std::ops::Range;

use super::builder::Builder;
use super::topology::wrap;
use super::tree::Tree;
use super::{Kind, Space, Span};

pub(super) fn next_pass(builder: &mut Builder<'_>) {
    let (plan, ranks) = (builder.plan, builder.ranks);
    if plan.kind.is_rooted() && plan.root < ranks.size && plan.root != ranks.me {
        return;
    }
    let own = Span::new(Space::Input, 0..plan.len);
    let sent = |rank| Span::new(Space::Input, plan.sent.block(rank));
    let received = |rank| Span::new(Space::Output, plan.received.block(rank));
    match (plan.kind, plan.root == ranks.me) {
        (Kind::Barrier | Kind::AllReduce | Kind::ReduceScatter, _) => all_reduce(builder),
        (Kind::Broadcast, _) => broadcast(builder),
        (Kind::Reduce, _) => reduce(builder),
        (Kind::Gather, true) => direct(builder, |_| None, |from| Some(received(from))),
        (Kind::Gather, false) => builder.send(plan.root, own),
        (Kind::Scatter, true) => direct(builder, |to| Some(sent(to)), |_| None),
        (Kind::Scatter, false) => builder.receive(plan.root, builder.output(0..plan.len)),
        (Kind::AllGather, _) => direct(builder, |_| Some(own), |from| Some(received(from))),
        (Kind::AllToAll, _) => direct(builder, |to| Some(sent(to)), |from| Some(received(from))),
        (Kind::Scan | Kind::ExclusiveScan | Kind::Neighbours, _) => unreachable!("it has no plan"),
    }
}

/// Each pass deals with a window of the other side's ranks. Two ranks meet in the round that is the
/// sum of their numbers, so both do in the same pass.
fn direct(
    builder: &mut Builder<'_>,
    sent: impl Fn(usize) -> Option<Span>,
    received: impl Fn(usize) -> Option<Span>,
) {
    let (me, size, remote) = (builder.ranks.me, builder.ranks.size, builder.plan.remote);
    let (rounds, window) = (size.max(remote), builder.limits.window);
    let partners = (builder.round()..rounds).take(window).map(|it| wrap(it + rounds - me, rounds));
    for partner in partners.filter(|&partner| partner < remote) {
        sent(partner).into_iter().for_each(|data| builder.send(size + partner, data));
        received(partner).into_iter().for_each(|into| builder.receive(size + partner, into));
    }
    builder.wait();
    builder.end_rounds(window, rounds);
}

fn broadcast(builder: &mut Builder<'_>) {
    let (me, root) = (builder.ranks.me, builder.plan.root);
    let segment = builder.paced_segment(builder.plan.len, builder.limits.relayed_segment, 1);
    let data = builder.output(segment);
    if me == root {
        builder.wait_leaving(1);
        return builder.send(builder.ranks.size, data);
    }
    if me == 0 {
        builder.receive(root, data);
    }
    Tree::new(builder.ranks, 0).broadcast(builder, data);
}

/// Combines one segment of this side's inputs, and says where the leader then has the result.
fn reduce_to_leader(builder: &mut Builder<'_>, tree: &Tree<'_>, segment: Range<usize>) -> Span {
    let sum = builder.scratch(if tree.children.is_empty() { 0 } else { segment.len() });
    builder.wait();
    tree.reduce(builder, builder.input(segment), sum)
}

fn reduce(builder: &mut Builder<'_>) {
    let (me, root) = (builder.ranks.me, builder.plan.root);
    let segment = builder.paced_segment(builder.plan.len, builder.limits.segment, 1);
    if me == root {
        builder.receive(builder.ranks.size, builder.output(segment));
        return builder.wait();
    }
    let result = reduce_to_leader(builder, &Tree::new(builder.ranks, 0), segment);
    if me == 0 {
        builder.send(root, result);
    }
}

/// The leaders swap their sides' results and pass them down. In a reduce-scatter, each rank keeps
/// only its own block of that.
fn all_reduce(builder: &mut Builder<'_>) {
    let (plan, ranks, tree) = (builder.plan, builder.ranks, Tree::new(builder.ranks, 0));
    let segment = builder.segment(plan.len, builder.limits.segment);
    let theirs = match plan.kind {
        Kind::ReduceScatter => builder.scratch(segment.len()),
        _ => builder.output(segment.clone()),
    };
    let ours = reduce_to_leader(builder, &tree, segment.clone());
    if ranks.me == 0 {
        builder.exchange((ranks.size, ours), (ranks.size, theirs));
    }
    tree.broadcast(builder, theirs);
    if plan.kind == Kind::ReduceScatter {
        let block = plan.sent.block(ranks.me);
        let kept = block.start.max(segment.start)..block.end.min(segment.end);
        if !kept.is_empty() {
            let from = |start: usize| kept.start - start..kept.end - start;
            builder.copy(theirs.part(from(segment.start)), builder.output(from(block.start)));
        }
    }
}
