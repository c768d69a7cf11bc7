//! Gather and scatter.
//!
//! Equal blocks go along a binomial tree. Only the root knows the lengths of unequal ones, so they
//! go directly. `blocks` has each rank's place in the root's buffer, and is empty elsewhere;
//! `own` is `None` if the root's block is in place.

use super::tree::Child;
use super::{Collective, NO_DATA, block};
use crate::datatype::{Data, too_large};
use crate::error::Result;
use crate::worker::zeroed;

impl Collective {
    pub(crate) fn gather(&self, own: Option<&Data>, blocks: &[Data], root: usize) {
        let tree = self.tree(root);
        let Some(parent) = tree.parent else {
            if tree.children().any(|child| child.ranks > 1) {
                self.require_exact_lengths();
            }
            self.recv_all(tree.children().map(|child| self.subtree(&child, blocks)));
            return own.into_iter().for_each(|own| self.copy(own, block(blocks, root)));
        };
        let own = own.unwrap_or(&NO_DATA);
        if tree.ranks == 1 {
            return self.send(parent, own);
        }
        self.require_exact_lengths();
        let mut relay = self.attempt(|| Relay::new(tree.ranks, own));
        self.copy(own, &relay.blocks(0, 1));
        self.recv_all(tree.children().map(|child| relay.subtree(&child)));
        self.send(parent, &relay.blocks(0, tree.ranks));
    }

    pub(crate) fn scatter(&self, blocks: &[Data], own: Option<&Data>, root: usize) {
        let tree = self.tree(root);
        let Some(parent) = tree.parent else {
            self.send_all(tree.children().rev().map(|child| self.subtree(&child, blocks)));
            return own.into_iter().for_each(|own| self.copy(block(blocks, root), own));
        };
        let own = own.unwrap_or(&NO_DATA);
        if tree.ranks == 1 {
            return self.recv(parent, own);
        }
        self.require_exact_lengths();
        let mut relay = self.attempt(|| Relay::new(tree.ranks, own));
        self.recv(parent, &relay.blocks(0, tree.ranks));
        self.send_all(tree.children().rev().map(|child| relay.subtree(&child)));
        self.copy(&relay.blocks(0, 1), own);
    }

    /// A child of the root, with the blocks of its subtree.
    fn subtree(&self, child: &Child, blocks: &[Data]) -> (usize, Data) {
        (child.rank, self.around(blocks, child.rank, child.ranks))
    }

    pub(crate) fn gatherv(&self, own: Option<&Data>, blocks: &[Data], root: usize) {
        if self.rank != root {
            return self.send(root, own.unwrap_or(&NO_DATA));
        }
        self.recv_all(self.others(blocks));
        own.into_iter().for_each(|own| self.copy(own, block(blocks, root)));
    }

    pub(crate) fn scatterv(&self, blocks: &[Data], own: Option<&Data>, root: usize) {
        if self.rank != root {
            return self.recv(root, own.unwrap_or(&NO_DATA));
        }
        self.send_all(self.others(blocks));
        own.into_iter().for_each(|own| self.copy(block(blocks, root), own));
    }

    /// Each other rank, with its block.
    fn others(&self, blocks: &[Data]) -> impl Iterator<Item = (usize, Data)> {
        let ranks = (1..self.size).map(|distance| self.ahead(distance));
        ranks.map(|rank| (rank, block(blocks, rank).clone()))
    }
}

/// The packed blocks of a subtree, on their way through its head.
#[derive(Default)]
struct Relay {
    bytes: Vec<u8>,
    block: usize,
}

impl Relay {
    fn new(ranks: usize, own: &Data) -> Result<Self> {
        let len = own.len().checked_mul(ranks).ok_or_else(too_large)?;
        Ok(Self { bytes: zeroed(len)?, block: own.len() })
    }

    fn blocks(&mut self, first: usize, count: usize) -> Data {
        Data::of(&mut self.bytes[first * self.block..][..count * self.block])
    }

    fn subtree(&mut self, child: &Child) -> (usize, Data) {
        (child.rank, self.blocks(child.distance, child.ranks))
    }
}
