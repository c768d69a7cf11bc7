//! A first-in, first-out list for each key, threaded through nodes that someone else owns.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Key;
use crate::error::OutOfMemory;

/// A node's neighbours in a circular list, so that the oldest node also leads to the newest.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Links {
    pub(super) older: u32,
    pub(super) newer: u32,
}

/// The nodes as one index sees them.
pub(super) trait Nodes {
    fn key(&self, node: u32) -> Key;
    fn links(&mut self, node: u32) -> &mut Links;
}

/// The oldest node of each key. The table holds node numbers alone, five bytes a slot.
#[derive(Debug, Default)]
pub(super) struct Index(HashTable<u32>);

#[inline]
fn hash(key: Key) -> u64 {
    // Fractional digits of the golden ratio and of pi; folding the product mixes every bit.
    let left = (u64::from(key.rank) << 32 | u64::from(key.tag)) ^ 0x243f_6a88_85a3_08d3;
    let right = u64::from(key.context) << 1 ^ 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(left) * u128::from(right);
    (product >> 64) as u64 ^ product as u64
}

impl Index {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn oldest(&self, nodes: &impl Nodes, key: Key) -> Option<u32> {
        self.0.find(hash(key), |&node| nodes.key(node) == key).copied()
    }

    pub(super) fn push(&mut self, nodes: &mut impl Nodes, node: u32) -> Result<(), OutOfMemory> {
        let key = nodes.key(node);
        let rehash = |&node: &u32| hash(nodes.key(node));
        self.0.try_reserve(1, rehash).map_err(|_| OutOfMemory)?;
        match self.0.entry(hash(key), |&other| nodes.key(other) == key, rehash) {
            Entry::Vacant(vacant) => {
                vacant.insert(node);
                *nodes.links(node) = Links { older: node, newer: node };
            }
            Entry::Occupied(occupied) => {
                let oldest = *occupied.get();
                let newest = std::mem::replace(&mut nodes.links(oldest).older, node);
                nodes.links(newest).newer = node;
                *nodes.links(node) = Links { older: newest, newer: oldest };
            }
        }
        Ok(())
    }

    /// Unlinks `node`, which is in this index.
    pub(super) fn remove(&mut self, nodes: &mut impl Nodes, node: u32) {
        let Links { older, newer } = *nodes.links(node);
        nodes.links(older).newer = newer;
        nodes.links(newer).older = older;
        if let Ok(mut oldest) = self.0.find_entry(hash(nodes.key(node)), |&other| other == node) {
            if newer == node {
                oldest.remove();
            } else {
                *oldest.get_mut() = newer;
            }
        }
    }
}
