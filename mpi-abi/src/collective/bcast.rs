//! Broadcast, down a binomial tree.

use super::{Team, wait_all};
use crate::datatype::Data;
use crate::error::Result;

impl Team {
    pub(crate) fn bcast(&self, data: &Data, root: usize) -> Result<()> {
        let tree = self.tree(root);
        let received = tree.parent.map_or(Ok(()), |parent| self.recv(parent, data));
        // A buffer that was too short is no reason to leave the subtree waiting.
        let passed_on =
            || wait_all(tree.children().rev().map(|child| self.isend(child.rank, data)));
        match received {
            Err(error) if error.class() != crate::abi::MPI_ERR_TRUNCATE => Err(error),
            _ => received.and(passed_on()),
        }
    }
}
