//! The copy queue: shared words through which two processes split the copying of one side's gets.
//!
//! The getter's gets, laid end to end, form one stream of bytes. A share is a range of that stream.
//! Either side takes the next share and copies it. The getter reads its shares. The owner of the
//! data, called the helper, writes its shares to the getter's memory or stages them in its ring. A
//! share may span several gets, so a run of short gets takes few system calls.

use std::ops::Range;

use super::sync::AtomicU64;
use super::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::write_gate::WriteGate;

/// The most gets in a copy queue at once.
pub(crate) const ENTRIES: usize = 64;

/// The helper is copying `helper_share`.
const HELPING: u64 = 1 << 63;
/// The helper could not copy `helper_share`, and waits for the getter to do so.
const RETURNED: u64 = 1 << 62;
const POSITION: u64 = RETURNED - 1;

/// One get, as the helper sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct CopyEntry {
    /// Its first byte's position in the stream.
    pub(crate) start: u64,
    pub(crate) len: u64,
    /// The target's address in the getter.
    pub(crate) into: u64,
    /// The helper's name for the source, and the offset in that.
    pub(crate) exposure: u64,
    pub(crate) offset: u64,
}

impl CopyEntry {
    /// The part of this get that lies in `share`, if any, as an offset in the get and a length.
    pub(crate) fn part(&self, share: &Range<u64>) -> Option<(u64, u64)> {
        let start = self.start.max(share.start);
        let end = self.start.saturating_add(self.len).min(share.end);
        (start < end).then(|| (start - self.start, end - start))
    }
}

#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct CopyQueue {
    /// The position up to which shares have been taken, with the flag [`HELPING`] or [`RETURNED`].
    cursor: AtomicU64,
    /// The end of the stream, and the number of gets in it so far.
    end: AtomicU64,
    count: AtomicU64,
    /// The length of a share.
    stride: AtomicU64,
    helper_share: [AtomicU64; 2],
    /// Not zero if the getter prefers staged shares. The next word is the end of the last staged
    /// share.
    staging: AtomicU64,
    staged: AtomicU64,
    pub(crate) write_gate: WriteGate,
    _line: [u64; 7],
    entries: Entries,
}

/// The words of each [`CopyEntry`], in a circular buffer.
#[derive(Debug)]
#[repr(transparent)]
struct Entries([[AtomicU64; 5]; ENTRIES]);

impl Default for Entries {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }
}

impl CopyQueue {
    /// Getter: appends the get numbered `count`, once number `count - ENTRIES` has completed.
    pub(crate) fn post(&self, count: u64, entry: CopyEntry, stride: u64) {
        let words = [entry.start, entry.len, entry.into, entry.exposure, entry.offset];
        for (word, value) in self.entries.0[count as usize % ENTRIES].iter().zip(words) {
            word.store(value, Relaxed);
        }
        self.stride.store(stride, Relaxed);
        // These pair with the loads in `entries` and `next_share`.
        self.count.store(count + 1, Release);
        self.end.store(entry.start + entry.len, Release);
    }

    /// Getter: says which kind of help it would like.
    pub(crate) fn set_staged(&self, staged: bool) {
        self.staging.store(staged.into(), Relaxed);
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.staging.load(Relaxed) != 0
    }

    /// The share that starts at `cursor`, no longer than `most`.
    fn next_share(&self, cursor: u64, most: u64) -> Option<Range<u64>> {
        let (start, end) = (cursor & POSITION, self.end.load(Acquire).min(POSITION));
        (start < end).then(|| start..end.min(start + self.stride.load(Relaxed).clamp(1, most)))
    }

    /// Getter: takes a share that was handed back, or else the next, of at most `most` bytes.
    pub(crate) fn take_share(&self, most: u64) -> Option<Range<u64>> {
        let mut cursor = self.cursor.load(Acquire);
        loop {
            if cursor & RETURNED != 0 {
                let [start, end] = self.helper_share.each_ref().map(|word| word.load(Relaxed));
                // Pairs with the load in `take_helper_share`, after which the helper reuses those
                // words.
                self.cursor.fetch_and(!RETURNED, Release);
                return Some(start..end);
            }
            let share = self.next_share(cursor, most)?;
            let taken = cursor & HELPING | share.end;
            match self.cursor.compare_exchange(cursor, taken, Acquire, Acquire) {
                Ok(_) => return Some(share),
                Err(changed) => cursor = changed,
            }
        }
    }

    /// Getter: the position before which everything has been copied. The getter must have read all
    /// its own shares, and taken the staged pieces up to position `unstaged` out of the ring.
    pub(crate) fn copied(&self, unstaged: u64) -> u64 {
        // These pair with the helper's stores, each of which follows all its earlier writes.
        let cursor = self.cursor.load(Acquire);
        let copied = if cursor <= POSITION { cursor } else { self.helper_share[0].load(Acquire) };
        if self.staged.load(Relaxed) > unstaged { copied.min(unstaged) } else { copied }
    }

    /// Getter: whether `take_share` would find a share.
    pub(crate) fn has_work(&self) -> bool {
        let cursor = self.cursor.load(Relaxed);
        cursor & RETURNED != 0 || cursor & POSITION < self.end.load(Relaxed)
    }

    /// Helper: whether `take_helper_share` would find a share.
    pub(crate) fn wants_help(&self) -> bool {
        self.cursor.load(Relaxed) < self.end.load(Relaxed).min(POSITION)
    }

    /// Helper: takes the next share to write, of at most `most` bytes. Call `finish_helper_share`
    /// next.
    pub(crate) fn take_helper_share(&self, most: u64) -> Option<Range<u64>> {
        let mut cursor = self.cursor.load(Acquire);
        while cursor & !POSITION == 0 {
            let share = self.next_share(cursor, most)?;
            self.helper_share[0].store(share.start, Release);
            self.helper_share[1].store(share.end, Relaxed);
            match self.cursor.compare_exchange(cursor, HELPING | share.end, AcqRel, Acquire) {
                Ok(_) => return Some(share),
                Err(changed) => cursor = changed,
            }
        }
        None
    }

    /// Helper: the gets from the newest back to the first in `share`. None of them can complete,
    /// so none is overwritten, while the helper holds that share.
    pub(crate) fn entries(&self, share: &Range<u64>) -> impl Iterator<Item = CopyEntry> {
        let count = self.count.load(Acquire);
        let mut reached = false;
        (count.saturating_sub(ENTRIES as u64)..count).rev().map_while(move |number| {
            let words = (!reached).then_some(&self.entries.0[number as usize % ENTRIES])?;
            let [start, len, into, exposure, offset] = words.each_ref().map(|w| w.load(Relaxed));
            reached = start <= share.start;
            Some(CopyEntry { start, len, into, exposure, offset })
        })
    }

    /// Helper: says that its share, which ends at `end`, is in the ring and not yet in place.
    pub(crate) fn note_staged(&self, end: u64) {
        self.staged.store(end, Relaxed);
    }

    /// Helper: reports its share as written, or hands it back.
    pub(crate) fn finish_helper_share(&self, written: bool) {
        // Pairs with the loads in `copied` and `take_share`.
        self.cursor.fetch_xor(if written { HELPING } else { HELPING | RETURNED }, Release);
    }
}
