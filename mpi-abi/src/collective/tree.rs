//! The binomial tree. Each subtree is a stretch of consecutive ranks, counting round from the root.

use super::Collective;

/// A child, and the subtree that it heads.
pub(super) struct Child {
    pub(super) rank: usize,
    /// How far it is ahead of its parent.
    pub(super) distance: usize,
    pub(super) ranks: usize,
}

/// One rank's position in the tree.
pub(super) struct Tree<'a> {
    coll: &'a Collective,
    pub(super) parent: Option<usize>,
    /// The size of its subtree, counting itself.
    pub(super) ranks: usize,
}

impl Collective {
    pub(super) fn tree(&self, root: usize) -> Tree<'_> {
        match self.behind(root) {
            0 => Tree { coll: self, parent: None, ranks: self.size },
            relative_rank => {
                let lowest_bit = 1 << relative_rank.trailing_zeros();
                let ranks = (self.size - relative_rank).min(lowest_bit);
                Tree { coll: self, parent: Some(self.behind(lowest_bit)), ranks }
            }
        }
    }
}

impl Tree<'_> {
    /// The nearest first.
    pub(super) fn children(&self) -> impl DoubleEndedIterator<Item = Child> {
        self.coll.doublings().filter(|&distance| distance < self.ranks).map(|distance| Child {
            rank: self.coll.ahead(distance),
            distance,
            ranks: distance.min(self.ranks - distance),
        })
    }
}
