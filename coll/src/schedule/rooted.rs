//! Broadcast and reduce: segments in a pipeline along the tree.

use super::builder::Builder;
use super::tree::Tree;

pub(super) fn broadcast(builder: &mut Builder<'_>) {
    let segment = builder.paced_segment(builder.plan.len, builder.longest_moved(), 1);
    Tree::new(builder.ranks, builder.plan.root).broadcast(builder, builder.output(segment));
}

/// If the order of operands matters, the tree starts at rank 0, which then sends to the root.
pub(super) fn reduce(builder: &mut Builder<'_>) {
    let (me, root) = (builder.ranks.me, builder.plan.root);
    let top = if builder.plan.commutes { root } else { 0 };
    let tree = Tree::new(builder.ranks, top);
    let segment = builder.paced_segment(builder.plan.len, builder.limits.segment, 1);
    let (own, output) = (builder.input(segment.clone()), builder.output(segment.clone()));
    let sum = match me == root || tree.children.is_empty() {
        true => output,
        false => builder.alternating_scratch(&segment),
    };
    builder.wait_leaving(1);
    let result = tree.reduce(builder, own, sum);
    if me == top && me == root {
        builder.copy(result, output);
    } else if me == top {
        builder.send(root, result);
    } else if me == root {
        builder.wait();
        builder.receive(top, output);
    }
}
