//! Reductions. Operands stay in rank order unless the operation commutes, and the same ranks always
//! combine them in the same way, so results repeat to the last bit.

use std::mem::swap;

use super::Team;
use crate::abi::Address;
use crate::datatype::Data;
use crate::error::Result;
use crate::op::{Reduction, Vector};

impl Team {
    /// `output` counts only at the root.
    pub(crate) fn reduce(
        &self,
        op: &Reduction,
        input: Address,
        output: Address,
        root: usize,
    ) -> Result<()> {
        let top = if op.commutes() { root } else { 0 };
        match self.reduce_to(op, input, top)? {
            Some(result) if top == root => op.copy(self.link, result.address, output),
            Some(result) => self.send(root, &result.data),
            None if self.rank == root => self.recv(top, &op.data(output)?),
            None => Ok(()),
        }
    }

    /// Up a binomial tree. Only `top` gets a result.
    fn reduce_to(&self, op: &Reduction, input: Address, top: usize) -> Result<Option<Vector>> {
        let tree = self.tree(top);
        if let (Some(parent), 1) = (tree.parent, tree.ranks) {
            return self.send(parent, &op.data(input)?).map(|()| None);
        }
        let (mut sum, mut next) = (op.scratch()?, op.scratch()?);
        op.copy(self.link, input, sum.address)?;
        for child in tree.children() {
            self.recv(child.rank, &next.data)?;
            op.apply(&sum, &next);
            swap(&mut sum, &mut next);
        }
        match tree.parent {
            Some(parent) => self.send(parent, &sum.data).map(|()| None),
            None => Ok(Some(sum)),
        }
    }

    /// Up the tree and down again. Rank `r` gets the elements from `starts[r]` to `starts[r + 1]`.
    pub(crate) fn reduce_scatter(
        &self,
        op: &Reduction,
        input: Address,
        starts: &[i64],
        own: &Data,
    ) -> Result<()> {
        let tree = self.tree(0);
        let result = self.reduce_to(op, input, 0)?.map_or_else(|| op.scratch(), Ok)?;
        let part = |first: usize, ranks: usize| {
            op.datatype.elements(
                result.address,
                starts[first],
                starts[first + ranks] - starts[first],
            )
        };
        if let Some(parent) = tree.parent {
            self.recv(parent, &part(self.rank, tree.ranks)?)?;
        }
        for child in tree.children().rev() {
            self.send(child.rank, &part(child.rank, child.ranks)?)?;
        }
        self.link.copy(&part(self.rank, 1)?, own)
    }

    /// By recursive doubling among a power of two of the ranks. To get down to that many, the
    /// first few pair off, and the odd one of each pair stands for both.
    pub(crate) fn allreduce(&self, op: &Reduction, input: Address, output: Address) -> Result<()> {
        let (rank, players) = (self.rank, 1 << self.size.ilog2());
        let pairs = self.size - players;
        let is_paired = rank < 2 * pairs;
        if is_paired && rank % 2 == 0 {
            self.send(rank + 1, &op.data(input)?)?;
            return self.recv(rank + 1, &op.data(output)?);
        }

        let (mut sum, mut other) = (op.workspace(self.link, output)?, op.scratch()?);
        op.copy(self.link, input, sum.address)?;
        if is_paired {
            self.recv(rank - 1, &other.data)?;
            op.apply(&other, &sum);
        }
        let seat = if is_paired { rank / 2 } else { rank - pairs };
        for opposite in self.doublings().filter(|&bit| bit < players).map(|bit| seat ^ bit) {
            let peer = if opposite < pairs { 2 * opposite + 1 } else { opposite + pairs };
            self.exchange(peer, &sum.data, peer, &other.data)?;
            if rank < peer {
                swap(&mut sum, &mut other);
            }
            op.apply(&other, &sum);
        }
        if is_paired {
            self.send(rank - 1, &sum.data)?;
        }
        op.copy(self.link, sum.address, output)
    }
}
