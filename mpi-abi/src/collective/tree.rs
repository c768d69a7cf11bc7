//! The binomial tree. Each subtree is a stretch of consecutive ranks, counting round from the root.

use super::Team;

/// A child, and the subtree that it heads.
pub(super) struct Child {
    pub(super) rank: usize,
    /// How far it is ahead of its parent.
    pub(super) distance: usize,
    pub(super) ranks: usize,
}

/// One rank's place in the tree.
pub(super) struct Tree<'a> {
    team: &'a Team,
    pub(super) parent: Option<usize>,
    /// The size of its subtree, counting itself.
    pub(super) ranks: usize,
}

impl Team {
    pub(super) fn tree(&self, root: usize) -> Tree<'_> {
        match self.behind(root) {
            0 => Tree { team: self, parent: None, ranks: self.size },
            place => {
                let lowest_bit = 1 << place.trailing_zeros();
                let ranks = (self.size - place).min(lowest_bit);
                Tree { team: self, parent: Some(self.behind(lowest_bit)), ranks }
            }
        }
    }
}

impl Tree<'_> {
    /// The nearest first.
    pub(super) fn children(&self) -> impl DoubleEndedIterator<Item = Child> {
        self.team.doublings().filter(|&distance| distance < self.ranks).map(|distance| Child {
            rank: self.team.ahead(distance),
            distance,
            ranks: distance.min(self.ranks - distance),
        })
    }
}
