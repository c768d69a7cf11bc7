//! The gets from one peer, on the getter's side.

use std::collections::{TryReserveError, VecDeque};
use std::ops::Range;
use std::time::Instant;
use std::{mem, ptr, slice};

use btl::{Token, copy};
use bytemuck::Zeroable;
use rustix::process::Pid;

use super::board::{Board, JOBS, Job};
use super::exposures::Key;
use super::remote::{Batch, Direction};
use super::strategy::{Chooser, Method, Patience, STOPGAP_SHARE, size_class};
use super::{LONGEST_SHARE, Reason, valgrind};

/// Below this, a second system call and its handshake cost more than the second core saves.
const SHORTEST_SHARE: u64 = 16 << 10;

#[derive(Debug)]
struct Get {
    job: Job,
    key: Key,
    token: Token,
    failure: Option<Reason>,
}

/// Unfinished gets, oldest first. They complete in that order.
#[derive(Debug, Default)]
pub(super) struct Gets {
    queue: VecDeque<Get>,
    /// How many of the queue are on the board.
    posted: usize,
    completed: u64,
    /// The end of the stream.
    end: u64,
    /// The end of the last piece taken from the ring.
    unstaged: u64,
    patience: Patience,
    /// One for each [`size_class`].
    choosers: [Chooser; 3],
    /// When a get last completed with a backlog behind it, and the class of that backlog.
    lap: Option<(Instant, usize)>,
}

/// Room to read a share in, kept between calls.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    pub(super) batch: Batch,
    seals: Vec<Key>,
}

impl Gets {
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn make_room(&mut self) -> Result<(), TryReserveError> {
        self.queue.try_reserve(1)
    }

    pub(super) fn push(&mut self, key: Key, offset: u64, into: u64, len: u64, token: Token) {
        let job = Job { start: self.end, len, into, exposure: key.exposure, offset };
        self.end += len;
        self.queue.push_back(Get { job, key, token, failure: None });
    }

    /// Puts as many gets on the board as it holds.
    pub(super) fn post(&mut self, board: &Board) {
        let Some(oldest) = self.queue.front() else { return };
        // Half for each side, and never so much that one waits long for the other at the end.
        let stride = (self.end - oldest.job.start).div_ceil(2).clamp(SHORTEST_SHARE, LONGEST_SHARE);
        if board.is_staged() != self.is_staged() {
            board.set_staged(self.is_staged());
        }
        for get in self.queue.iter().take(JOBS).skip(self.posted) {
            board.post(self.completed + self.posted as u64, get.job, stride);
            self.posted += 1;
        }
    }

    /// Whoever waits for a lone get is about to use the data, so it is best in this core's cache.
    fn is_staged(&self) -> bool {
        self.backlog().is_none_or(|class| self.choosers[class].method() == Method::Staged)
    }

    /// The [`size_class`] of the mean get, if there are several. One method serves them all.
    fn backlog(&self) -> Option<usize> {
        let count = self.queue.len() as u64;
        (count > 1).then(|| size_class((self.end - self.queue[0].job.start) / count))
    }

    /// Takes a share to read, unless the helper can be expected to stage it.
    pub(super) fn claim(&mut self, board: &Board) -> Option<Range<u64>> {
        if !self.is_staged() {
            return board.claim(LONGEST_SHARE);
        }
        (board.has_work() && self.patience.is_exhausted()).then(|| board.claim(STOPGAP_SHARE))?
    }

    /// The posted gets that have bytes in `range`.
    fn within(&self, range: &Range<u64>) -> Range<usize> {
        let first = self.queue.partition_point(|get| get.job.start + get.job.len <= range.start);
        let last = self.queue.partition_point(|get| get.job.start < range.end).min(self.posted);
        first.min(last)..last
    }

    /// Puts the piece that starts at position `start` of the stream in its place, and says whether
    /// it could be one: pieces come in order, and only for gets that have been posted.
    pub(super) fn unstage(&mut self, start: u64, piece: &[u8]) -> bool {
        let range = start..start.saturating_add(piece.len() as u64);
        if range.is_empty() || range.start < self.unstaged || range.end > self.posted_end() {
            return false;
        }
        for Get { job, .. } in self.queue.range(self.within(&range)) {
            let Some((skip, len)) = job.part(&range) else { continue };
            let bytes = &piece[(job.start + skip - start) as usize..][..len as usize];
            let target = ptr::with_exposed_provenance_mut::<u8>((job.into + skip) as usize);
            // SAFETY: this is part of the target of a get that is unfinished. It may not be
            // initialised, but `copy` only writes to it.
            copy(unsafe { slice::from_raw_parts_mut(target, bytes.len()) }, bytes);
        }
        self.unstaged = range.end;
        self.patience.renew();
        true
    }

    /// The position before which all has been copied.
    pub(super) fn copied(&self, board: &Board) -> u64 {
        board.copied(self.unstaged)
    }

    /// Reads `share` from process `pid`, and returns how many bytes came.
    pub(super) fn read(&mut self, pid: Pid, share: &Range<u64>, scratch: &mut Scratch) -> u64 {
        let gets = self.within(share);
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

    /// Reads the data and then, in the same call, each key's seal. A matching seal proves that the
    /// pid was still the peer's, and that the region was exposed throughout. The kernel unpins one
    /// range's pages before it pins the next, with full barriers, which orders the reads on ARM too.
    fn try_read(
        &self,
        pid: Pid,
        gets: Range<usize>,
        share: &Range<u64>,
        Scratch { batch, seals }: &mut Scratch,
    ) -> Result<u64, Reason> {
        let sound = self.queue.range(gets).filter(|get| get.failure.is_none());
        let mut bytes = 0;
        batch.clear();
        seals.clear();
        for Get { job, key, .. } in sound.clone() {
            if let Some((skip, len)) = job.part(share) {
                batch.push(job.into + skip, key.address + job.offset + skip, len);
                bytes += len;
            }
            seals.push(Key::zeroed());
        }
        for (get, seal) in sound.clone().zip(&mut *seals) {
            let local = (&raw mut *seal).expose_provenance() as u64;
            batch.push(local, get.key.seal, size_of::<Key>() as u64);
        }
        // SAFETY: each local range is a seal, or part of the target of a get that is unfinished.
        unsafe { batch.run(pid, Direction::Read) }?;
        sound.map(|get| &get.key).eq(&*seals).then_some(bytes).ok_or(Reason::Key)
    }

    /// Whether all of the oldest get lies before position `copied`.
    pub(super) fn is_due(&self, copied: u64) -> bool {
        self.posted > 0 && self.queue[0].job.start + self.queue[0].job.len <= copied
    }

    /// Takes the oldest get, if it is due.
    pub(super) fn complete(&mut self, copied: u64) -> Option<(Token, Result<(), Reason>)> {
        let get = self.is_due(copied).then(|| self.queue.pop_front())??;
        self.posted -= 1;
        self.completed += 1;
        let lap = self.backlog().map(|class| (Instant::now(), class));
        if let (Some((then, was)), Some((now, class))) = (mem::replace(&mut self.lap, lap), lap)
            && was == class
        {
            self.choosers[class].record(get.job.len, now - then);
        }
        valgrind::mark_defined(get.job.into, get.job.len);
        Some((get.token, get.failure.map_or(Ok(()), Err)))
    }

    /// The end of what is on the board.
    pub(super) fn posted_end(&self) -> u64 {
        self.queue.get(self.posted).map_or(self.end, |get| get.job.start)
    }

    pub(super) fn abandon(&mut self) -> impl Iterator<Item = Token> {
        self.posted = 0;
        self.queue.drain(..).map(|get| get.token)
    }
}
