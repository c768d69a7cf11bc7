//! Gather and scatter.
//!
//! Equal blocks go along a binomial tree. Only the root knows the lengths of unequal ones, so they
//! go directly. `blocks` has each rank's place in the root's buffer, and is empty elsewhere;
//! `own` is `None` if the root's block is in place.

use super::tree::{Child, Tree};
use super::{Team, around, wait_all};
use crate::datatype::{Data, too_large};
use crate::error::Result;
use crate::link::zeroed;

impl Team {
    pub(crate) fn gather(&self, own: Option<&Data>, blocks: &[Data], root: usize) -> Result<()> {
        let tree = self.tree(root);
        let (Some(parent), Some(own)) = (tree.parent, own) else {
            let parts = Self::parts(&tree, blocks)?;
            wait_all(parts.iter().map(|(child, data)| self.irecv(*child, data)))?;
            return own.map_or(Ok(()), |own| self.link.copy(own, &blocks[root]));
        };
        if tree.ranks == 1 {
            return self.send(parent, own);
        }
        let mut relay = Relay::new(&tree, own)?;
        self.link.copy(own, &relay.blocks(0, 1))?;
        wait_all(tree.children().map(|child| self.irecv(child.rank, &relay.part(&child))))?;
        self.send(parent, &relay.blocks(0, tree.ranks))
    }

    pub(crate) fn scatter(&self, blocks: &[Data], own: Option<&Data>, root: usize) -> Result<()> {
        let tree = self.tree(root);
        let (Some(parent), Some(own)) = (tree.parent, own) else {
            let parts = Self::parts(&tree, blocks)?;
            wait_all(parts.iter().rev().map(|(child, data)| self.isend(*child, data)))?;
            return own.map_or(Ok(()), |own| self.link.copy(&blocks[root], own));
        };
        if tree.ranks == 1 {
            return self.recv(parent, own);
        }
        let mut relay = Relay::new(&tree, own)?;
        self.recv(parent, &relay.blocks(0, tree.ranks))?;
        wait_all(tree.children().rev().map(|child| self.isend(child.rank, &relay.part(&child))))?;
        self.link.copy(&relay.blocks(0, 1), own)
    }

    /// Each of the root's children, with the blocks of its subtree.
    fn parts(tree: &Tree<'_>, blocks: &[Data]) -> Result<Vec<(usize, Data)>> {
        tree.children()
            .map(|child| Ok((child.rank, around(blocks, child.rank, child.ranks)?)))
            .collect()
    }

    pub(crate) fn gatherv(&self, own: Option<&Data>, blocks: &[Data], root: usize) -> Result<()> {
        match own {
            Some(own) if self.rank != root => self.send(root, own),
            _ => {
                wait_all(self.others().map(|rank| self.irecv(rank, &blocks[rank])))?;
                own.map_or(Ok(()), |own| self.link.copy(own, &blocks[root]))
            }
        }
    }

    pub(crate) fn scatterv(&self, blocks: &[Data], own: Option<&Data>, root: usize) -> Result<()> {
        match own {
            Some(own) if self.rank != root => self.recv(root, own),
            _ => {
                wait_all(self.others().map(|rank| self.isend(rank, &blocks[rank])))?;
                own.map_or(Ok(()), |own| self.link.copy(&blocks[root], own))
            }
        }
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.size).map(|distance| self.ahead(distance))
    }
}

/// The packed blocks of a subtree, on their way through its head.
struct Relay {
    bytes: Vec<u8>,
    block: usize,
}

impl Relay {
    fn new(tree: &Tree<'_>, own: &Data) -> Result<Self> {
        let len = own.len().checked_mul(tree.ranks).ok_or_else(too_large)?;
        Ok(Self { bytes: zeroed(len)?, block: own.len() })
    }

    fn blocks(&mut self, first: usize, count: usize) -> Data {
        Data::of(&mut self.bytes[first * self.block..][..count * self.block])
    }

    fn part(&mut self, child: &Child) -> Data {
        self.blocks(child.distance, child.ranks)
    }
}
