//! Gather and scatter.
//!
//! Among few ranks, and where only the root knows the lengths, blocks go directly. Otherwise they
//! go along the tree, and each pass takes the same segment of every block.

use std::ops::Range;

use super::builder::Builder;
use super::tree::Tree;
use super::{Space, Span};

fn is_direct(builder: &Builder<'_>) -> bool {
    builder.plan.is_varying || builder.ranks.size <= builder.limits.few_ranks
}

/// The ranks that the root deals with in this pass.
fn window(builder: &mut Builder<'_>) -> impl Iterator<Item = usize> + use<> {
    let (me, size, done) = (builder.ranks.me, builder.ranks.size, builder.round());
    builder.end_rounds(builder.limits.window, size - 1);
    (done + 1..size).take(builder.limits.window).map(move |distance| (me + distance) % size)
}

/// One segment of each block in a subtree, on its way through the subtree's head.
struct Relay<'a> {
    tree: Tree<'a>,
    segment: Range<usize>,
    scratch: Span,
}

impl<'a> Relay<'a> {
    fn new(builder: &mut Builder<'a>) -> Self {
        let tree = Tree::new(builder.ranks, builder.plan.root);
        let most = builder.limits.relayed_segment / builder.ranks.size;
        let segment = builder.paced_segment(builder.plan.len, most, builder.ranks.size);
        let held = if tree.children.is_empty() { 0 } else { tree.places.len() };
        Self { scratch: builder.scratch(held * segment.len()), tree, segment }
    }

    fn at(&self, places: &Range<usize>) -> Span {
        let start = |place| (place - self.tree.places.start) * self.segment.len();
        self.scratch.part(start(places.start)..start(places.end))
    }

    fn own(&self) -> Span {
        self.scratch.part(0..self.segment.len())
    }

    /// For the root: where each other rank's segment is held, and where it is in `space`.
    fn others(&self, space: Space, block: usize) -> impl Iterator<Item = (Span, Span)> {
        self.tree.places.clone().skip(1).map(move |place| {
            let start = self.tree.rank(place) * block;
            let part = Span::new(space, start + self.segment.start..start + self.segment.end);
            (self.at(&(place..place + 1)), part)
        })
    }
}

pub(super) fn gather(builder: &mut Builder<'_>) {
    let (plan, me) = (builder.plan, builder.ranks.me);
    let own = |range| Span::new(Space::Input, range);
    if is_direct(builder) {
        if me != plan.root {
            return builder.send(plan.root, own(0..plan.len));
        }
        let is_first = builder.round() == 0;
        for rank in window(builder) {
            builder.receive(rank, builder.output(plan.received.block(rank)));
        }
        if is_first && !plan.in_place {
            builder.copy(own(0..plan.len), builder.output(plan.received.block(me)));
        }
        return builder.wait();
    }

    let relay = Relay::new(builder);
    let (own, tree) = (own(relay.segment.clone()), &relay.tree);
    builder.wait();
    tree.children.iter().for_each(|child| builder.receive(child.rank, relay.at(&child.places)));
    match tree.parent {
        Some(parent) if tree.children.is_empty() => builder.send(parent, own),
        Some(parent) => {
            builder.copy(own, relay.own());
            builder.wait();
            builder.send(parent, relay.at(&tree.places));
        }
        None => {
            if !plan.in_place {
                builder
                    .copy(own, builder.output(plan.received.block(me)).part(relay.segment.clone()));
            }
            builder.wait();
            relay.others(Space::Output, plan.len).for_each(|(held, to)| builder.copy(held, to));
        }
    }
}

pub(super) fn scatter(builder: &mut Builder<'_>) {
    let (plan, me) = (builder.plan, builder.ranks.me);
    let block = |rank| Span::new(Space::Input, plan.sent.block(rank));
    if is_direct(builder) {
        if me != plan.root {
            return builder.receive(plan.root, builder.output(0..plan.len));
        }
        let is_first = builder.round() == 0;
        window(builder).for_each(|rank| builder.send(rank, block(rank)));
        if is_first && !plan.in_place {
            builder.copy(block(me), builder.output(0..plan.len));
        }
        return builder.wait();
    }

    let relay = Relay::new(builder);
    let (own, tree) = (builder.output(relay.segment.clone()), &relay.tree);
    builder.wait();
    let held = match tree.parent {
        Some(parent) if tree.children.is_empty() => return builder.receive(parent, own),
        Some(parent) => {
            builder.receive(parent, relay.at(&tree.places));
            builder.wait();
            Some(relay.own())
        }
        None => {
            relay.others(Space::Input, plan.len).for_each(|(held, from)| builder.copy(from, held));
            (!plan.in_place).then(|| block(me).part(relay.segment.clone()))
        }
    };
    tree.children.iter().rev().for_each(|child| builder.send(child.rank, relay.at(&child.places)));
    held.into_iter().for_each(|held| builder.copy(held, own));
}
