//! Broadcast, down a binomial tree.

use super::Collective;
use crate::datatype::Data;

impl Collective {
    pub(crate) fn bcast(&self, data: &Data, root: usize) {
        let tree = self.tree(root);
        if let Some(parent) = tree.parent {
            self.recv(parent, data);
        }
        self.send_all(tree.children().rev().map(|child| (child.rank, data.clone())));
    }
}
