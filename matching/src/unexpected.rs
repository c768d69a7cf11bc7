//! Messages that wait for a receive.

use std::mem;

use crate::index::{Index, Links, Nodes};
use crate::pattern::Shape;
use crate::restored::Restored;
use crate::{Envelope, NONE, OutOfMemory, Pattern};

/// Nodes come in chunks, so that a deep queue has no doubled vector's slack and is never copied.
const CHUNK: usize = 64;

/// In [`Node::indexed`]: the node is among the restored ones, and not in the queue's own lists.
const RESTORED: u8 = 1 << 4;

const STALE: &str = "the entry has been freed";

/// Names a message from [`Unexpected::push`] until [`Unexpected::free`]. Using one outside that
/// time, or with another queue, is a bug that may panic or mix up messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry(u32);

/// Messages in order of arrival, each with a payload `T`. The caller numbers the arrivals,
/// upwards, so that a message that is [restored](Self::restore) finds its place again.
#[derive(Debug)]
pub struct Unexpected<T> {
    arena: Arena<T>,
    free: u32,
    oldest: u32,
    newest: u32,
    len: usize,
    indexes: [Index; 4],
    /// For each shape, the oldest message that is not in its index. No newer one is either.
    unindexed: [u32; 4],
    restored: Restored,
}

#[derive(Debug)]
struct Arena<T>(Vec<Box<[Node<T>; CHUNK]>>);

#[derive(Debug)]
struct Node<T> {
    key: Envelope,
    /// A bit for each shape whose index holds this node.
    indexed: u8,
    arrival: u64,
    /// In order of arrival, ending in `NONE`. A free node's `newer` is the next free one.
    queue: Neighbours,
    by_shape: [Links; 4],
    /// `None` in a free node.
    payload: Option<T>,
}

#[derive(Debug, Clone, Copy)]
struct Neighbours {
    older: u32,
    newer: u32,
}

impl<T> Arena<T> {
    #[inline]
    fn get(&self, node: u32) -> &Node<T> {
        &self.0[node as usize / CHUNK][node as usize % CHUNK]
    }

    #[inline]
    fn get_mut(&mut self, node: u32) -> &mut Node<T> {
        &mut self.0[node as usize / CHUNK][node as usize % CHUNK]
    }
}

struct View<'a, T>(&'a mut Arena<T>, Shape);

impl<T> Nodes for View<'_, T> {
    #[inline]
    fn key(&self, node: u32) -> Envelope {
        self.0.get(node).key.masked(self.1)
    }

    #[inline]
    fn links(&mut self, node: u32) -> &mut Links {
        &mut self.0.get_mut(node).by_shape[self.1.index()]
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            arena: Arena(Vec::new()),
            free: NONE,
            oldest: NONE,
            newest: NONE,
            len: 0,
            indexes: Default::default(),
            unindexed: [NONE; 4],
            restored: Restored::default(),
        }
    }
}

impl<T> Unexpected<T> {
    /// The bytes that a message takes at worst: its node, and two buckets in each index.
    pub const BYTES_PER_ENTRY: usize = size_of::<Node<T>>() + 4 * 2 * size_of::<u32>();

    /// The number of queued messages.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no message is queued.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes an entry that is not queued, to be [restored](Self::restore).
    #[inline(always)]
    pub fn insert_unlinked(
        &mut self,
        key: Envelope,
        arrival: u64,
        payload: T,
    ) -> Result<Entry, OutOfMemory> {
        if self.free == NONE {
            self.grow()?;
        }
        let at = self.free;
        let node = self.arena.get_mut(at);
        self.free = node.queue.newer;
        (node.key, node.arrival) = (key, arrival);
        // It was `None`, but dropping it could take a call.
        mem::forget(node.payload.replace(payload));
        Ok(Entry(at))
    }

    /// Queues a message that has arrived after all the others.
    #[inline(always)]
    pub fn push(&mut self, key: Envelope, arrival: u64, payload: T) -> Result<Entry, OutOfMemory> {
        let Entry(at) = self.insert_unlinked(key, arrival, payload)?;
        self.arena.get_mut(at).queue = Neighbours { older: self.newest, newer: NONE };
        match mem::replace(&mut self.newest, at) {
            NONE => self.oldest = at,
            older => self.arena.get_mut(older).queue.newer = at,
        }
        self.unindexed = self.unindexed.map(|first| if first == NONE { at } else { first });
        self.len += 1;
        Ok(Entry(at))
    }

    /// Queues an unlinked entry in the place that its arrival gives it.
    pub fn restore(&mut self, entry: Entry) {
        let node = self.arena.get_mut(entry.0);
        node.indexed = RESTORED;
        self.restored.insert(node.key, node.arrival, entry);
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self) -> Result<(), OutOfMemory> {
        let end = u32::try_from((self.arena.0.len() + 1) * CHUNK).map_err(|_| OutOfMemory)?;
        let first = end - CHUNK as u32;
        let mut chunk = Vec::new();
        chunk.try_reserve_exact(CHUNK)?;
        chunk.extend((first + 1..end).chain([NONE]).map(|newer| {
            let (key, indexed, arrival, by_shape, payload) = Default::default();
            let queue = Neighbours { older: NONE, newer };
            Node { key, indexed, arrival, queue, by_shape, payload }
        }));
        self.arena.0.try_reserve(1)?;
        self.arena.0.push(chunk.try_into().map_err(|_| OutOfMemory)?);
        self.free = first;
        Ok(())
    }

    /// The oldest message that `pattern` accepts. It stays in the queue.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Result<Option<Entry>, OutOfMemory> {
        match self.next_for(pattern) {
            Some((entry, ..)) => Ok(Some(entry)),
            None if self.len == 0 => Ok(None),
            None => self.search(pattern),
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Result<Option<Entry>, OutOfMemory> {
        let queued = self.search_queue(pattern)?;
        if self.restored.is_empty() {
            return Ok(queued);
        }
        Ok(queued.into_iter().chain(self.restored.find(pattern)).min_by_key(|&it| self.arrival(it)))
    }

    #[inline(always)]
    fn search_queue(&mut self, pattern: Pattern) -> Result<Option<Entry>, OutOfMemory> {
        let shape = pattern.shape.index();
        let (index, next) = (&mut self.indexes[shape], &mut self.unindexed[shape]);
        let mut view = View(&mut self.arena, pattern.shape);
        if let Some(position) = index.find(&mut view, pattern.key) {
            return Ok(Some(Entry(position.oldest)));
        }
        while *next != NONE {
            if view.key(*next) == pattern.key {
                return Ok(Some(Entry(*next)));
            }
            index.push(&mut view, *next)?;
            let node = view.0.get_mut(*next);
            node.indexed |= 1 << shape;
            *next = node.queue.newer;
        }
        Ok(None)
    }

    /// The oldest message of all, if `pattern` accepts it and none has been restored. This is
    /// [`find`](Self::find) for a fast path that must make no call.
    #[inline(always)]
    pub fn next_for(&self, pattern: Pattern) -> Option<(Entry, Envelope, &T)> {
        let is_plain = self.len > 0 && self.restored.is_empty();
        let Node { key, payload, .. } = is_plain.then(|| self.arena.get(self.oldest))?;
        pattern.accepts(*key).then_some((Entry(self.oldest), *key, payload.as_ref()?))
    }

    /// Takes a queued message out of the queue, so that nothing matches it. Its entry stays valid.
    #[inline(always)]
    pub fn unlink(&mut self, Entry(at): Entry) {
        let node = self.arena.get_mut(at);
        let (Neighbours { older, newer }, indexed) = (node.queue, mem::take(&mut node.indexed));
        self.len -= 1;
        if indexed != 0 && self.unindex(at, indexed) {
            return;
        }
        match older {
            NONE => self.oldest = newer,
            _ => self.arena.get_mut(older).queue.newer = newer,
        }
        match newer {
            NONE => self.newest = older,
            _ => self.arena.get_mut(newer).queue.older = older,
        }
        self.unindexed = self.unindexed.map(|first| if first == at { newer } else { first });
    }

    /// Takes a node out of the indexes that hold it, and says whether it was a restored one.
    #[inline(never)]
    fn unindex(&mut self, node: u32, indexed: u8) -> bool {
        if indexed == RESTORED {
            let Node { key, arrival, .. } = *self.arena.get(node);
            self.restored.remove(key, arrival);
        }
        for shape in Shape::ALL.into_iter().filter(|shape| indexed & 1 << shape.index() != 0) {
            self.indexes[shape.index()].remove(&mut View(&mut self.arena, shape), node);
        }
        indexed == RESTORED
    }

    /// Ends an entry that is not queued, and returns its message.
    #[inline(always)]
    pub fn free(&mut self, Entry(at): Entry) -> (Envelope, T) {
        let node = self.arena.get_mut(at);
        node.queue.newer = mem::replace(&mut self.free, at);
        (node.key, node.payload.take().expect(STALE))
    }

    /// The envelope and the payload of a message.
    #[inline]
    pub fn get(&self, Entry(at): Entry) -> (Envelope, &T) {
        let node = self.arena.get(at);
        (node.key, node.payload.as_ref().expect(STALE))
    }

    /// The number that a message arrived with.
    #[inline]
    pub fn arrival(&self, Entry(at): Entry) -> u64 {
        self.arena.get(at).arrival
    }

    /// The payload of a message. For an entry that has been freed it is `None`, or that of a later
    /// message.
    pub fn payload_mut(&mut self, Entry(at): Entry) -> Option<&mut T> {
        self.arena.get_mut(at).payload.as_mut()
    }

    /// The queued messages: those that were restored, and then the others, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.restored.entries().chain(self.walk(self.oldest, |links| links.newer))
    }

    /// The queued messages that are newer than `arrival` and were not restored, newest first.
    pub fn arrived_after(&self, arrival: u64) -> impl Iterator<Item = Entry> {
        let newest_first = self.walk(self.newest, |links| links.older);
        newest_first.take_while(move |&entry| self.arrival(entry) > arrival)
    }

    fn walk(&self, from: u32, step: fn(Neighbours) -> u32) -> impl Iterator<Item = Entry> {
        let valid = |node| (node != NONE).then_some(Entry(node));
        std::iter::successors(valid(from), move |at| valid(step(self.arena.get(at.0).queue)))
    }
}
