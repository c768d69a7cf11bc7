//! The gets from one peer, on the getter's side.

use std::collections::{TryReserveError, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::{ptr, slice};

use btl::{Token, copy};
use bytemuck::Zeroable;
use rustix::process::Pid;

use super::copy_queue::{CopyEntry, CopyQueue, ENTRIES};
use super::cross_memory::{Batch, Direction};
use super::exposures::ExposureKey;
use super::stall::{FALLBACK_SHARE, StallTimer};
use super::{DeclineReason, LONGEST_SHARE};
use crate::config::EAGER_ON_A_MESH;
use crate::cpu;

/// The shortest share. Below this, a second system call and its handshake cost more than the second
/// core saves.
const SHORTEST_SHARE: u64 = 16 << 10;

/// A direct get of such a length is halved: the getter reads the first half, called the front, and
/// leaves the rest to the helper. The halves of a longer get would not fit a core's cache.
const HALVED: RangeInclusive<u64> = SHORTEST_SHARE..=2 * LONGEST_SHARE;

#[derive(Debug)]
struct Get {
    /// What is posted to the copy queue: all of the get except its front.
    entry: CopyEntry,
    /// The length of the first part, which this side reads itself, or 0. Splitting every get in the
    /// same way keeps each half of a reused buffer in the cache of the core that copies it.
    front: u64,
    key: ExposureKey,
    token: Token,
    failure: Option<DeclineReason>,
}

impl Get {
    fn len(&self) -> u64 {
        self.front + self.entry.len
    }
}

/// What the getter reads in one call.
#[derive(Debug)]
pub(super) enum Share {
    /// The fronts of the gets at these indices.
    Fronts(Range<usize>),
    /// This range of the copy queue's stream.
    Queued(Range<u64>),
}

impl Share {
    /// The part of `get` that lies in this share, if any, as an offset in the get and a length.
    fn part(&self, get: &Get) -> Option<(u64, u64)> {
        match self {
            Self::Fronts(_) => (get.front > 0).then_some((0, get.front)),
            Self::Queued(range) => get.entry.part(range).map(|(skip, len)| (get.front + skip, len)),
        }
    }
}

/// Unfinished gets, oldest first. They complete in that order.
#[derive(Debug, Default)]
pub(super) struct Gets {
    queue: VecDeque<Get>,
    /// How many of these gets have been posted to the copy queue.
    posted: usize,
    /// How many of these gets come before the first one whose front is still to be read.
    fronts_read: usize,
    /// The total length of these gets.
    bytes: u64,
    completed: u64,
    /// The end of the stream.
    end: u64,
    /// The end of the last piece taken from the ring.
    unstaged: u64,
    helper_stall: StallTimer,
    /// Whether the cores lie on a mesh interconnect, across which the ring is slow.
    on_mesh: bool,
}

/// Buffers for the system call that copies a share, kept so that it allocates nothing.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    pub(super) batch: Batch,
    owner_copies: Vec<ExposureKey>,
}

impl Gets {
    pub(super) fn new(on_mesh: bool) -> Self {
        Self { on_mesh, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn make_room(&mut self) -> Result<(), TryReserveError> {
        self.queue.try_reserve(1)
    }

    /// Adds a get, and returns whether it was halved.
    pub(super) fn push(
        &mut self,
        key: ExposureKey,
        offset: u64,
        into: u64,
        len: u64,
        token: Token,
        expects_help: bool,
    ) -> bool {
        self.bytes += len;
        let mean = self.bytes / (self.len() as u64 + 1);
        let may_halve =
            if self.len() == 0 { self.is_direct_alone() } else { mean <= LONGEST_SHARE };
        let is_halved = may_halve && expects_help && HALVED.contains(&len);
        // The halves meet at the start of a cache line.
        let front = if is_halved { len / 2 - (into + len / 2) % 64 } else { 0 };
        let (into, offset, len) = (into + front, offset + front, len - front);
        let entry = CopyEntry { start: self.end, len, into, exposure: key.exposure, offset };
        self.end += len;
        self.fronts_read += usize::from(front == 0 && self.fronts_read == self.len());
        self.queue.push_back(Get { entry, front, key, token, failure: None });
        is_halved
    }

    /// Posts as many waiting gets as the copy queue has room for.
    pub(super) fn post(&mut self, copy_queue: &CopyQueue) {
        let Some(oldest) = self.queue.front() else { return };
        // A share is half of what is left, but never so long that one side waits long for the other
        // at the end.
        let stride =
            (self.end - oldest.entry.start).div_ceil(2).clamp(SHORTEST_SHARE, LONGEST_SHARE);
        if copy_queue.is_staged() != self.is_staged() {
            copy_queue.set_staged(self.is_staged());
        }
        for get in self.queue.iter().take(ENTRIES).skip(self.posted) {
            copy_queue.post(self.completed + self.posted as u64, get.entry, stride);
            self.posted += 1;
        }
    }

    /// Whether the owner should copy through its ring. A backlog of gets is copied directly, which
    /// moves each byte once instead of twice.
    fn is_staged(&self) -> bool {
        self.len() <= 1 && !self.is_direct_alone()
    }

    /// Whether a lone get is copied directly. Usually it is staged, because its caller is about to
    /// use the data and staging leaves that in this core's cache.
    fn is_direct_alone(&self) -> bool {
        self.on_mesh && self.bytes > EAGER_ON_A_MESH as u64
    }

    pub(super) fn has_unread_fronts(&self) -> bool {
        self.fronts_read < self.len()
    }

    /// Takes a share to read, unless the helper can be expected to stage all that is left.
    pub(super) fn take_share(&mut self, copy_queue: &CopyQueue) -> Option<Share> {
        if self.has_unread_fronts() {
            return Some(self.take_fronts());
        }
        if !self.is_staged() {
            return copy_queue.take_share(LONGEST_SHARE).map(Share::Queued);
        }
        let is_late = copy_queue.has_work() && self.helper_stall.has_expired();
        is_late.then(|| copy_queue.take_share(FALLBACK_SHARE).map(Share::Queued))?
    }

    fn take_fronts(&mut self) -> Share {
        let (first, mut bytes) = (self.fronts_read, 0);
        let fits = |get: &&Get| {
            bytes += get.front;
            bytes <= LONGEST_SHARE
        };
        self.fronts_read += self.queue.range(first..).take(ENTRIES).take_while(fits).count();
        let share = Share::Fronts(first..self.fronts_read);
        self.fronts_read +=
            self.queue.range(self.fronts_read..).take_while(|get| get.front == 0).count();
        share
    }

    /// The posted gets that have bytes in `range`.
    fn within(&self, range: &Range<u64>) -> Range<usize> {
        let first =
            self.queue.partition_point(|get| get.entry.start + get.entry.len <= range.start);
        let last = self.queue.partition_point(|get| get.entry.start < range.end).min(self.posted);
        first.min(last)..last
    }

    /// Copies a staged piece, which starts at position `start` of the stream, to its targets.
    /// Returns false if it is not valid: pieces come in order, and only for gets that have been
    /// posted.
    pub(super) fn unstage(&mut self, start: u64, piece: &[u8]) -> bool {
        let range = start..start.saturating_add(piece.len() as u64);
        if range.is_empty() || range.start < self.unstaged || range.end > self.posted_end() {
            return false;
        }
        for Get { entry, .. } in self.queue.range(self.within(&range)) {
            let Some((skip, len)) = entry.part(&range) else { continue };
            let bytes = &piece[(entry.start + skip - start) as usize..][..len as usize];
            let target = ptr::with_exposed_provenance_mut::<u8>((entry.into + skip) as usize);
            // SAFETY: this is part of the target of a get that is unfinished. It may not be
            // initialised, but `copy` only writes to it.
            copy(unsafe { slice::from_raw_parts_mut(target, bytes.len()) }, bytes);
        }
        self.unstaged = range.end;
        self.helper_stall.reset();
        true
    }

    /// The position before which all has been copied.
    pub(super) fn copied(&self, copy_queue: &CopyQueue) -> u64 {
        copy_queue.copied(self.unstaged)
    }

    /// Reads `share` from process `pid`, and returns how many bytes came.
    pub(super) fn read(&mut self, pid: Pid, share: &Share, scratch: &mut Scratch) -> u64 {
        let gets = match share {
            Share::Fronts(gets) => gets.clone(),
            Share::Queued(range) => self.within(range),
        };
        self.try_read(pid, gets.clone(), share, scratch).unwrap_or_else(|_| {
            // One get's bad key or page must not fail its neighbours.
            let alone = |index| {
                let outcome = self.try_read(pid, index..index + 1, share, scratch);
                let failure = &mut self.queue[index].failure;
                *failure = failure.or(outcome.err());
                outcome.unwrap_or(0)
            };
            gets.map(alone).sum()
        })
    }

    /// Reads the data and then, in the same system call, the owner's copy of each key. A matching
    /// copy proves that the pid was still the peer's, and that the region was exposed throughout.
    /// The kernel unpins one range's pages before it pins the next, with full barriers, which
    /// orders the reads on ARM too.
    fn try_read(
        &self,
        pid: Pid,
        gets: Range<usize>,
        share: &Share,
        Scratch { batch, owner_copies }: &mut Scratch,
    ) -> Result<u64, DeclineReason> {
        let sound = self.queue.range(gets).filter(|get| get.failure.is_none());
        let mut bytes = 0;
        batch.clear();
        owner_copies.clear();
        for get @ Get { entry, front, key, .. } in sound.clone() {
            if let Some((skip, len)) = share.part(get) {
                batch.push(
                    entry.into - front + skip,
                    key.address + (entry.offset - front) + skip,
                    len,
                );
                bytes += len;
            }
            owner_copies.push(ExposureKey::zeroed());
        }
        for (get, owner_copy) in sound.clone().zip(&mut *owner_copies) {
            let local = (&raw mut *owner_copy).expose_provenance() as u64;
            batch.push(local, get.key.owner_copy, size_of::<ExposureKey>() as u64);
        }
        // SAFETY: each local range is an element of `owner_copies`, or part of the target of a get
        // that is unfinished.
        unsafe { batch.run(pid, Direction::Read) }?;
        sound.map(|get| &get.key).eq(&*owner_copies).then_some(bytes).ok_or(DeclineReason::Key)
    }

    /// Whether all of the oldest get lies before position `copied`.
    pub(super) fn is_due(&self, copied: u64) -> bool {
        self.posted.min(self.fronts_read) > 0
            && self.queue[0].entry.start + self.queue[0].entry.len <= copied
    }

    /// Takes the oldest get, if it is due.
    pub(super) fn complete(&mut self, copied: u64) -> Option<(Token, Result<(), DeclineReason>)> {
        let get = self.is_due(copied).then(|| self.queue.pop_front())??;
        self.posted -= 1;
        self.fronts_read -= 1;
        self.bytes -= get.len();
        self.completed += 1;
        cpu::mark_defined(get.entry.into - get.front, get.len());
        Some((get.token, get.failure.map_or(Ok(()), Err)))
    }

    /// The position in the stream at which the posted gets end.
    pub(super) fn posted_end(&self) -> u64 {
        self.queue.get(self.posted).map_or(self.end, |get| get.entry.start)
    }

    pub(super) fn abandon(&mut self) -> impl Iterator<Item = Token> {
        (self.posted, self.fronts_read, self.bytes) = (0, 0, 0);
        self.queue.drain(..).map(|get| get.token)
    }
}
