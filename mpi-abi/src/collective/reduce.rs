//! Reductions. Operands stay in rank order unless the operation commutes, and the same ranks always
//! combine them in the same way, so results repeat to the last bit.

use std::mem::swap;

use super::Collective;
use crate::abi::Address;
use crate::datatype::Data;
use crate::op::{Reduction, Vector};

impl Collective {
    /// `output` counts only at the root.
    pub(crate) fn reduce(&self, op: &Reduction, input: Address, output: Address, root: usize) {
        let top = if op.commutes() { root } else { 0 };
        match self.reduce_to(op, input, top) {
            Some(result) if top == root => self.copy_vector(op, result.address, output),
            Some(result) => self.send(root, &result.data),
            None if self.rank == root => self.recv(top, &self.attempt(|| op.data(output))),
            None => {}
        }
    }

    /// Up a binomial tree. Only `top` gets a result.
    fn reduce_to(&self, op: &Reduction, input: Address, top: usize) -> Option<Vector> {
        let tree = self.tree(top);
        self.require_exact_lengths();
        if let (Some(parent), 1) = (tree.parent, tree.ranks) {
            self.send(parent, &self.attempt(|| op.data(input)));
            return None;
        }
        let (mut sum, mut next) = self.attempt(|| Ok((op.scratch()?, op.scratch()?)));
        self.copy_vector(op, input, sum.address);
        for child in tree.children() {
            self.recv(child.rank, &next.data);
            self.apply(op, &sum, &next);
            swap(&mut sum, &mut next);
        }
        let Some(parent) = tree.parent else { return Some(sum) };
        self.send(parent, &sum.data);
        None
    }

    /// Up the tree and down again. Rank `r` gets the elements from `starts[r]` to `starts[r + 1]`.
    pub(crate) fn reduce_scatter(
        &self,
        op: &Reduction,
        input: Address,
        starts: &[i64],
        own: &Data,
    ) {
        let tree = self.tree(0);
        let result = self.reduce_to(op, input, 0).unwrap_or_else(|| self.attempt(|| op.scratch()));
        let part = |first: usize, ranks: usize| {
            self.attempt(|| {
                let count = starts[first + ranks] - starts[first];
                op.datatype.elements(result.address, starts[first], count)
            })
        };
        if let Some(parent) = tree.parent {
            self.recv(parent, &part(self.rank, tree.ranks));
        }
        for child in tree.children().rev() {
            self.send(child.rank, &part(child.rank, child.ranks));
        }
        self.copy(&part(self.rank, 1), own);
    }

    /// By recursive doubling among a power of two of the ranks. To get down to that many, the
    /// first few pair off, and the odd one of each pair stands for both.
    pub(crate) fn allreduce(&self, op: &Reduction, input: Address, output: Address) {
        self.require_exact_lengths();
        let (rank, power_of_two) = (self.rank, 1 << self.size.ilog2());
        let pairs = self.size - power_of_two;
        let is_paired = rank < 2 * pairs;
        if is_paired && rank % 2 == 0 {
            self.send(rank + 1, &self.attempt(|| op.data(input)));
            return self.recv(rank + 1, &self.attempt(|| op.data(output)));
        }

        let (mut sum, mut other) =
            self.attempt(|| Ok((op.workspace(self.worker, output)?, op.scratch()?)));
        self.copy_vector(op, input, sum.address);
        if is_paired {
            self.recv(rank - 1, &other.data);
            self.apply(op, &other, &sum);
        }
        let virtual_rank = if is_paired { rank / 2 } else { rank - pairs };
        for opposite in
            self.doublings().filter(|&bit| bit < power_of_two).map(|bit| virtual_rank ^ bit)
        {
            let peer = if opposite < pairs { 2 * opposite + 1 } else { opposite + pairs };
            self.exchange(peer, &sum.data, peer, &other.data);
            if rank < peer {
                swap(&mut sum, &mut other);
            }
            self.apply(op, &other, &sum);
        }
        if is_paired {
            self.send(rank - 1, &sum.data);
        }
        self.copy_vector(op, sum.address, output);
    }

    fn copy_vector(&self, op: &Reduction, from: Address, to: Address) {
        self.attempt(|| op.copy(self.worker, from, to));
    }

    /// After a failure the vectors may be empty, or hold no valid operands.
    fn apply(&self, op: &Reduction, left: &Vector, right: &Vector) {
        if !self.has_failed() {
            op.apply(left, right);
        }
    }
}
