//! A lock-free ring of records, with one writer and one reader.
//!
//! A record is a header word followed by its payload. The header holds a stamp made from the
//! record's position, so the reader learns of a small message and gets its bytes in one cache
//! line, and the two sides share no index on the fast path.
//!
//! Positions count bytes and never wrap. A record that starts near the end of the ring runs on
//! into spare room behind it, and the bytes that it would have wrapped onto stay unused that lap.

mod idle;

use std::mem;
use std::ops::{Range, RangeInclusive};

use super::cpu::prefetch_for_write;
use super::shm::segment::Segment;
use super::stores::{self, StorePolicy};
use super::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU64, fence, light_fence};

/// Records start at multiples of this, so that two small ones share a cache line and no small one
/// straddles two lines.
pub(crate) const SLOT: usize = 32;
pub(crate) const HEADER: usize = 8;
pub(crate) const LINE: usize = 64;
/// The longest payload of a record that takes two lines.
const TWO_LINES: usize = 2 * LINE - HEADER;

/// How far ahead the writer prefetches. Stores take effect in order, so without this a run of small
/// records waits for one line at a time. Prefetching much further ahead does not help.
const AHEAD: u64 = 4 * LINE as u64;

/// After a record of such a length, the writer prefetches the lines for another like it. Longer
/// records copy more quickly without that. Where lines are claimed, that is so from a shorter
/// length.
const PREFETCHED: RangeInclusive<usize> = LINE - HEADER + 1..=2048 + LINE;
const PREFETCHED_IF_CLAIMED: usize = 512 + LINE;

/// The longest payload: an eighth of the ring up to 1 MiB, and room for a caller's own header.
pub(crate) const fn longest(capacity: usize) -> usize {
    (if capacity < 8 << 20 { capacity / 8 } else { 1 << 20 }) + LINE - HEADER
}

/// The bytes that a ring takes, with its spare room.
pub(crate) const fn footprint(capacity: usize) -> usize {
    capacity + HEADER + longest(capacity)
}

/// Where the record after one of `len` bytes at `position` starts.
#[inline]
fn after(position: u64, len: usize) -> u64 {
    if len <= SLOT - HEADER {
        position + SLOT as u64
    } else {
        (position + (HEADER + len + LINE - 1) as u64) & !(LINE as u64 - 1)
    }
}

/// Marks a record as a piece of a staged get, which is not for the user. With this bit the header's
/// length is not valid, so the fast path needs no separate test for it.
const PIECE_FLAG: u64 = 1 << 63;

/// A record's first word: [`PIECE_FLAG`], the length in 23 bits, the kind in 8, and the stamp in 32.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Header(pub(crate) u64);

impl Header {
    #[inline]
    pub(crate) fn new(position: u64, kind: u8, len: usize) -> Self {
        Self((len as u64) << 40 | u64::from(kind) << 32 | u64::from(!position as u32))
    }

    /// Whether this header has the stamp of `position`. A stamp is never zero, because positions
    /// are even.
    #[inline]
    fn is_at(self, position: u64) -> bool {
        self.0 as u32 == !position as u32
    }

    #[inline]
    pub(crate) fn kind(self) -> u8 {
        (self.0 >> 32) as u8
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        (self.0 >> 40) as usize
    }

    /// The header without its mark, if it is that of a piece.
    pub(crate) fn as_piece(self) -> Option<Self> {
        (self.0 & PIECE_FLAG != 0).then_some(Self(self.0 & !PIECE_FLAG))
    }
}

/// Keeps its content off others' cache lines, which x86 fetches in pairs and some ARM cores make
/// 128 bytes long.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// The words that the two sides share besides the records.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct RingControl {
    /// [`FENCED`] and [`PARKED`]. The writer reads it after every record, so it seldom changes.
    reader_state: Padded<AtomicU64>,
    flow: Padded<Flow>,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Flow {
    /// The reader has finished with everything before this position.
    released: AtomicU64,
    /// Not zero if the writer may be asleep until there is more room.
    writer_waiting: AtomicU64,
    /// Zero until the writer closes normally, and then one more than its last position.
    final_position: AtomicU64,
    /// Not zero while the writer's stores bypass the cache. This is only a hint.
    streaming: AtomicU64,
}

/// The writer must fence after each record, because the reader's heavy fence does not reach it.
const FENCED: u64 = 1;
/// The reader is not polling this ring. The next record's writer clears this and signals the
/// doorbell.
const PARKED: u64 = 2;

/// The sending end.
#[derive(Debug)]
pub(crate) struct Writer {
    segment: Segment,
    position: u64,
    /// Everything before this position is known to be free.
    limit: u64,
    longest: usize,
    policy: StorePolicy,
    /// The position when the writer last fell idle.
    idle_position: u64,
    /// The positions whose lines `reserve` has yet to claim.
    wanted: Range<u64>,
    /// Up to this position, a long record has been written recently, so streaming may stay on.
    long_until: u64,
    /// The last value stored in [`Flow::streaming`].
    streaming: bool,
}

impl Writer {
    /// Starts writing to a ring that its reader has not seen yet.
    pub(crate) fn new(segment: Segment, policy: StorePolicy) -> Self {
        segment.control().reader_state.0.store(FENCED, Relaxed);
        let capacity = segment.capacity();
        Self {
            segment,
            position: 0,
            limit: capacity as u64,
            longest: longest(capacity),
            policy,
            idle_position: 0,
            wanted: 0..0,
            long_until: 0,
            streaming: false,
        }
    }

    #[inline]
    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Where the next record goes.
    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Whether there is known to be room for `len` bytes, and for the header after them.
    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        (len <= TWO_LINES || len <= self.longest) && after(self.position, len) < self.limit
    }

    /// Prefetches the lines for a short reply to a message of `len` bytes, so that they arrive
    /// while the caller prepares the reply. That is no use after a longer message: by the time of
    /// the reply, the polling reader would have taken the first line back.
    #[inline(always)]
    pub(crate) fn expect_reply(&self, len: usize) {
        if len <= TWO_LINES {
            prefetch_for_write(self.segment.header(self.position));
            prefetch_for_write(self.segment.header(after(self.position, len) - SLOT as u64));
        }
    }

    /// Notes that a long record is about to be written, and says whether to stream it.
    pub(crate) fn begin_long(&mut self) -> bool {
        self.long_until = self.position + self.segment.capacity() as u64 / 4;
        self.update_streaming()
    }

    fn update_streaming(&mut self) -> bool {
        let streaming = self.policy.streams && self.position < self.long_until;
        if mem::replace(&mut self.streaming, streaming) != streaming {
            self.segment.control().flow.0.streaming.store(streaming.into(), Relaxed);
        }
        streaming
    }

    /// Takes back the room that the reader has released, and says whether `len` bytes fit now.
    pub(crate) fn reclaim(&mut self, len: usize) -> bool {
        // Pairs with the store in `release`: the reader's last look precedes our overwriting.
        let load = || self.segment.control().flow.0.released.load(Acquire);
        let limit = |released: u64| released.min(self.position) + self.segment.capacity() as u64;
        if self.policy.adapts && self.position < self.long_until {
            let (released, time) = stores::timed(load);
            // A changed value had to come from the reader's core, so its load time shows how far
            // away that core is.
            if mem::replace(&mut self.limit, limit(released)) != self.limit {
                self.policy.note(time);
            }
        } else {
            self.limit = limit(load());
            self.update_streaming();
        }
        self.fits(len)
    }

    /// The start of the first line beyond the one that the reader polls.
    fn unread(&self) -> u64 {
        (self.position + 1).next_multiple_of(LINE as u64)
    }

    /// Claims the lines of `positions` as far as the ring has room, and returns where it stopped.
    /// The range must not start before `unread`.
    fn claim(&mut self, positions: Range<u64>) -> u64 {
        if positions.end > self.limit {
            self.reclaim(0);
        }
        let end = positions.end.min(self.limit);
        // SAFETY: this room is free, and the reader looks no further than `position`.
        unsafe { self.segment.claim(self.position, positions.start..end) };
        end
    }

    /// How many records of `len` bytes would fit now, while still leaving room for one of the
    /// longest.
    pub(crate) fn room_for(&mut self, len: usize) -> usize {
        self.reclaim(len);
        let free = self.limit.saturating_sub(after(self.position, self.longest) + LINE as u64);
        (free / (HEADER + len).next_multiple_of(LINE) as u64) as usize
    }

    /// As `reclaim`, but if the answer is no, the reader's next `release` asks for a wake-up.
    pub(crate) fn reclaim_or_wait(&mut self, len: usize) -> bool {
        self.segment.control().flow.0.writer_waiting.store(1, Relaxed);
        // Pairs with the fence in `release`: it sees the flag, or we see the room.
        fence(SeqCst);
        self.reclaim(len)
    }

    /// Publishes the `len` bytes that have been written at `position`, and that `fits` allowed.
    /// Returns true if the ring may be parked, in which case call
    /// [`must_signal`](Self::must_signal).
    #[inline(always)]
    pub(crate) fn publish(&mut self, kind: u8, len: usize) -> bool {
        self.publish_as(Header::new(self.position, kind, len), len)
    }

    /// As `publish`, for a piece of a get.
    pub(crate) fn publish_piece(&mut self, len: usize) -> bool {
        self.publish_as(Header(Header::new(self.position, 0, len).0 | PIECE_FLAG), len)
    }

    #[inline(always)]
    fn publish_as(&mut self, word: Header, len: usize) -> bool {
        let (start, end) = (self.position, after(self.position, len));
        let (header, next) = (self.segment.header(start), self.segment.header(end));
        let reader_state = &self.segment.control().reader_state.0;
        // Payload from the previous lap may look like the next header. Always clearing that word
        // would move a second cache line between the cores, whereas reading it first does not.
        if Header(next.load(Relaxed)).is_at(end) {
            next.store(0, Relaxed);
        }
        // Pairs with the load in `peek`, and publishes the payload and the cleared word.
        header.store(word.0, Release);
        self.position = end;
        prefetch_for_write(self.segment.header(end + AHEAD));
        if PREFETCHED.contains(&len) && (len <= PREFETCHED_IF_CLAIMED || !self.policy.claims) {
            for line in 1..(after(end, len) + AHEAD - end) / LINE as u64 + 1 {
                prefetch_for_write(self.segment.header(end + line * LINE as u64));
            }
        }
        // Pairs with the heavy fence after `park`: the reader sees the record, or we see the flag.
        light_fence();
        reader_state.load(Relaxed) != 0
    }

    /// Whether the reader has parked the ring, and so must be signalled about the record just
    /// published.
    pub(crate) fn must_signal(&self) -> bool {
        // Pairs with the ordinary fence after `park`.
        fence(SeqCst);
        let reader_state = &self.segment.control().reader_state.0;
        reader_state.load(Relaxed) & PARKED != 0
            && reader_state.fetch_and(!PARKED, Relaxed) & PARKED != 0
    }

    /// Marks the ring as closed normally at the current position.
    pub(crate) fn finish(self) {
        // Pairs with the load in `ending`.
        self.segment.control().flow.0.final_position.store(self.position + 1, Release);
    }
}

/// How a ring whose writer has gone came to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The writer closed normally, at the reader's position.
    Finished,
    /// The writer did not close.
    Abrupt,
    /// The writer closed at some other position.
    Corrupt,
}

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Reader {
    segment: Segment,
    position: u64,
    /// The position from which another batch of room is worth releasing.
    release_at: u64,
    longest: usize,
    claims: bool,
}

impl Reader {
    pub(crate) fn new(segment: Segment, StorePolicy { claims, .. }: StorePolicy) -> Self {
        let capacity = segment.capacity();
        Self {
            segment,
            position: 0,
            release_at: Self::batch(capacity),
            longest: longest(capacity),
            claims,
        }
    }

    /// How much room is released at a time. A drained ring holds back at most this and one record,
    /// which leaves room for a record of any length.
    fn batch(capacity: usize) -> u64 {
        capacity as u64 / 8
    }

    #[inline]
    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Where the next record is, or will be.
    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// A copy of the next record's header, if there is one.
    #[inline]
    pub(crate) fn peek(&self) -> Option<Header> {
        // Pairs with the store in `publish`.
        let header = Header(self.segment.header(self.position).load(Acquire));
        header.is_at(self.position).then_some(header)
    }

    /// Whether the record lies inside the ring's footprint.
    #[inline]
    pub(crate) fn is_valid(&self, header: Header) -> bool {
        header.len() <= self.longest
    }

    #[inline]
    pub(crate) fn should_release(&self) -> bool {
        self.position >= self.release_at
    }

    /// Gives back the room of all records taken so far, and says whether to wake the writer.
    pub(crate) fn release(&mut self) -> bool {
        let batch = Self::batch(self.segment.capacity());
        let released = mem::replace(&mut self.release_at, self.position + batch) - batch;
        let flow = &self.segment.control().flow.0;
        if self.claims && flow.streaming.load(Relaxed) == 0 {
            // SAFETY: these records have been taken, and their room is not the writer's yet.
            unsafe { self.segment.claim(released, released..self.position) };
        }
        // Pairs with the load in `reclaim`.
        flow.released.store(self.position, Release);
        // Pairs with the fence in `reclaim_or_wait`.
        fence(SeqCst);
        flow.writer_waiting.load(Relaxed) != 0 && flow.writer_waiting.swap(0, Relaxed) != 0
    }

    /// Steps over the record and returns its position. It stays intact until the next `release`.
    #[inline]
    pub(crate) fn take(&mut self, header: Header) -> u64 {
        let start = self.position;
        self.position = after(start, header.len());
        start
    }

    /// Passes records to `take`, with their positions, and steps over each that it accepts. Stops
    /// after `most`, at a record that is not valid, or when a release is due. Returns how many were
    /// accepted.
    #[inline(always)]
    pub(crate) fn take_while(
        &mut self,
        most: i32,
        mut take: impl FnMut(&Segment, u64, Header) -> bool,
    ) -> i32 {
        let (mut position, mut left) = (self.position, most);
        while left > 0 && position < self.release_at {
            // Pairs with the store in `publish`.
            let header = Header(self.segment.header(position).load(Acquire));
            if !(header.is_at(position)
                && self.is_valid(header)
                && take(&self.segment, position, header))
            {
                break;
            }
            (position, left) = (after(position, header.len()), left - 1);
        }
        self.position = position;
        most - left
    }

    /// Asks the writer to signal its next record. The caller must then fence (heavily, unless
    /// `fenced`) and `peek` once more.
    pub(crate) fn park(&self, fenced: bool) {
        self.segment
            .control()
            .reader_state
            .0
            .store(PARKED | if fenced { FENCED } else { 0 }, Relaxed);
    }

    /// Lets the writer publish without signalling.
    pub(crate) fn unpark(&self, fenced: bool) {
        self.segment.control().reader_state.0.store(if fenced { FENCED } else { 0 }, Relaxed);
    }

    /// Whether the writer has been silent since `park`.
    pub(crate) fn is_parked(&self) -> bool {
        self.segment.control().reader_state.0.load(Relaxed) & PARKED != 0
    }

    /// With the writer gone: how the ring ended, or `None` while records remain.
    pub(crate) fn ending(&self) -> Option<Ending> {
        // Pairs with the store in `finish`.
        let final_position = self.segment.control().flow.0.final_position.load(Acquire);
        self.peek().is_none().then_some(match final_position {
            0 => Ending::Abrupt,
            end if end == self.position + 1 => Ending::Finished,
            _ => Ending::Corrupt,
        })
    }
}
