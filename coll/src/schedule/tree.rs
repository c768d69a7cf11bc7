//! The binary tree, and moving data up and down it.
//!
//! One tree serves all lengths. It is as shallow as a binomial tree, and no rank passes data on
//! more than twice within its host or to other hosts. Ranks are numbered in pre-order, so each
//! subtree is a stretch of consecutive **places**, which keeps operands and blocks in order.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::builder::Builder;
use super::topology::{Ranks, wrap};
use super::{Side, Span};

pub(super) struct Child {
    pub(super) rank: usize,
    /// The places of its subtree.
    pub(super) places: Range<usize>,
}

/// One rank's part of a tree.
pub(super) struct Tree<'a> {
    pub(super) parent: Option<usize>,
    /// In the order of their places: those on this host, and then the others.
    pub(super) children: ArrayVec<Child, 4>,
    /// The places of this rank's subtree, which start with its own.
    pub(super) places: Range<usize>,
    ranks: Ranks<'a>,
    /// The positions on the root's host, and the root's among them.
    home: Range<usize>,
    root: usize,
}

/// The parent of node `node` among `count`, and the end of its subtree.
fn find(node: usize, count: usize) -> (Option<usize>, usize) {
    let (mut parent, mut subtree) = (None, 0..count);
    while subtree.start != node {
        let [first, second] = subtrees(subtree.clone());
        (parent, subtree) = (Some(subtree.start), if node < first.end { first } else { second });
    }
    (parent, subtree.end)
}

/// The two parts below the head of `subtree`, either of which may be empty.
fn subtrees(subtree: Range<usize>) -> [Range<usize>; 2] {
    let middle = subtree.start + 1 + subtree.len() / 2;
    [subtree.start + 1..middle, middle..subtree.end]
}

impl<'a> Tree<'a> {
    /// A tree within each host, and one among their heads, so that one edge enters each host.
    pub(super) fn new(ranks: Ranks<'a>, root: usize) -> Self {
        let (hosts, first) = (ranks.host_count(), ranks.host_of(root));
        let host = wrap(ranks.host_of(ranks.me) + hosts - first, hosts);
        let place = |host| ranks.ranks_on(first, host);
        let mut tree = Self::within(ranks, root, place(host)..place(host + 1));
        if tree.parent.is_none() {
            let (parent, end) = find(host, hosts);
            tree.parent = parent.map(|host| tree.rank(place(host)));
            tree.adopt(subtrees(host..end).map(|hosts| place(hosts.start)..place(hosts.end)));
            tree.places.end = place(end);
        }
        tree
    }

    /// The tree of this rank's host alone, from its leader. Its places go on to the other hosts.
    pub(super) fn of_host(ranks: Ranks<'a>) -> Self {
        let host = ranks.host_of(ranks.me);
        Self::within(ranks, ranks.leader(host), 0..ranks.host(host).len())
    }

    /// The tree among `places`, which are those of this rank's host.
    fn within(ranks: Ranks<'a>, root: usize, places: Range<usize>) -> Self {
        let (home, root) = (ranks.host(ranks.host_of(root)), ranks.position(root));
        let position = ranks.position(ranks.me);
        let own = match home.contains(&position) {
            true => wrap(position + home.len() - root, home.len()),
            false => wrap(position + ranks.size - home.start, ranks.size),
        };
        let (parent, end) = find(own - places.start, places.len());
        let (children, subtree) = (ArrayVec::new(), own..places.start + end);
        let mut tree = Self { parent: None, children, places: subtree, ranks, home, root };
        tree.parent = parent.map(|parent| tree.rank(places.start + parent));
        tree.adopt(subtrees(tree.places.clone()));
        tree
    }

    fn adopt(&mut self, subtrees: [Range<usize>; 2]) {
        for places in subtrees.into_iter().filter(|places| !places.is_empty()) {
            self.children.push(Child { rank: self.rank(places.start), places });
        }
    }

    /// The rank at a place. The root's host comes first, counting round from the root.
    pub(super) fn rank(&self, place: usize) -> usize {
        let Range { start, end } = self.home;
        self.ranks.rank(match place < end - start {
            true => start + wrap(self.root - start + place, end - start),
            false => wrap(start + place, self.ranks.size),
        })
    }

    /// Receives `data` from the parent, and starts sending it to the children. The sends of the
    /// segment before overlap the receive.
    pub(super) fn broadcast(&self, builder: &mut Builder<'_>, data: Span) {
        if let Some(parent) = self.parent {
            builder.receive(parent, data);
        }
        builder.wait_leaving(self.children.len());
        self.children.iter().rev().for_each(|child| builder.send(child.rank, data));
    }

    /// Combines `own` with the children's results in `sum`, and starts sending that to the parent.
    /// Says where this rank's result is, which for a leaf is `own`.
    pub(super) fn reduce(&self, builder: &mut Builder<'_>, mut own: Span, sum: Span) -> Span {
        for child in &self.children {
            builder.receive_reduce(child.rank, Side::Right, own, sum);
            builder.wait_leaving(1);
            own = sum;
        }
        if let Some(parent) = self.parent {
            builder.send(parent, own);
        }
        own
    }
}
