//! Receives that wait for a message.

use std::collections::VecDeque;

use super::index::{Index, Links, Nodes};
use super::{Key, Shape};
use crate::Pattern;
use crate::error::OutOfMemory;

/// Posted receives, each known by a small number that the caller picks.
#[derive(Debug, Default)]
pub(crate) struct Posted {
    /// The newest receives, in order. No search has passed them yet.
    fresh: VecDeque<(Pattern, u32)>,
    /// The older ones, each in the index for its shape.
    indexes: [Index; 4],
    nodes: Vec<Node>,
    indexed: usize,
    next_order: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Node {
    key: Key,
    /// `None` while the node is in no index.
    shape: Option<Shape>,
    links: Links,
    /// Decides between the oldest receives of different shapes.
    order: u64,
}

impl Nodes for Vec<Node> {
    #[inline]
    fn key(&self, node: u32) -> Key {
        self[node as usize].key
    }

    #[inline]
    fn links(&mut self, node: u32) -> &mut Links {
        &mut self[node as usize].links
    }
}

impl Posted {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.fresh.len() + self.indexed
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: u32) -> Result<(), OutOfMemory> {
        if self.fresh.len() == self.fresh.capacity() {
            self.fresh.try_reserve(1)?;
        }
        self.fresh.push_back((pattern, receive));
        Ok(())
    }

    /// Removes the oldest receive that accepts `key`.
    #[inline(always)]
    pub(crate) fn take(&mut self, key: Key) -> Result<Option<u32>, OutOfMemory> {
        if self.indexed == 0 {
            match self.fresh.front() {
                None => return Ok(None),
                Some(&(pattern, receive)) if pattern.accepts(key) => {
                    self.fresh.pop_front();
                    return Ok(Some(receive));
                }
                Some(_) => {}
            }
        }
        self.search(key.context, key.rank, key.tag)
    }

    /// Takes the key in pieces, which go in registers.
    #[inline(never)]
    fn search(&mut self, context: u32, rank: u32, tag: u32) -> Result<Option<u32>, OutOfMemory> {
        let key = Key { context, rank, tag };
        let candidates = Shape::ALL.into_iter().filter_map(|shape| {
            let index = &self.indexes[shape.index()];
            if index.is_empty() { None } else { index.oldest(&self.nodes, key.masked(shape)) }
        });
        if let Some(receive) = candidates.min_by_key(|&node| self.nodes[node as usize].order) {
            self.unindex(receive);
            return Ok(Some(receive));
        }
        self.index_until(|pattern, _| pattern.accepts(key))
    }

    /// Removes `receive`, which is posted.
    pub(crate) fn remove(&mut self, receive: u32) {
        if self.fresh.back().is_some_and(|&(_, newest)| newest == receive) {
            self.fresh.pop_back();
        } else if !self.unindex(receive) && self.index_until(|_, other| other == receive).is_err() {
            self.fresh.retain(|&(_, other)| other != receive);
        }
    }

    /// Removes the oldest fresh receive that is `wanted`, and indexes those before it.
    fn index_until(
        &mut self,
        wanted: impl Fn(Pattern, u32) -> bool,
    ) -> Result<Option<u32>, OutOfMemory> {
        while let Some(&(pattern, receive)) = self.fresh.front() {
            let found = wanted(pattern, receive);
            if !found {
                self.index(pattern, receive)?;
            }
            self.fresh.pop_front();
            if found {
                return Ok(Some(receive));
            }
        }
        Ok(None)
    }

    fn index(&mut self, pattern: Pattern, receive: u32) -> Result<(), OutOfMemory> {
        let at = receive as usize;
        if at >= self.nodes.len() {
            self.nodes.try_reserve(at + 1 - self.nodes.len())?;
            self.nodes.resize(at + 1, Node::default());
        }
        self.nodes[at] = Node { key: pattern.key, order: self.next_order, ..Node::default() };
        self.indexes[pattern.shape.index()].push(&mut self.nodes, receive)?;
        self.nodes[at].shape = Some(pattern.shape);
        self.next_order += 1;
        self.indexed += 1;
        Ok(())
    }

    /// Takes `receive` out of its index, and says whether it was in one.
    fn unindex(&mut self, receive: u32) -> bool {
        let shape = self.nodes.get_mut(receive as usize).and_then(|node| node.shape.take());
        let Some(shape) = shape else { return false };
        self.indexes[shape.index()].remove(&mut self.nodes, receive);
        self.indexed -= 1;
        true
    }
}
