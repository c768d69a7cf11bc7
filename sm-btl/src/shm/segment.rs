//! The layout of the shared memory that one side makes for one peer.

use std::ops::{Range, RangeInclusive};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use btl::{Error, ErrorKind, Result};
use memoffset::offset_of;
use static_assertions::const_assert_eq;

use super::mapping::Mapping;
use super::status::Status;
use crate::ring::{self, LINE, RingControl};
use crate::rma::CopyQueue;
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;

/// What comes before the ring's records. It is all atomics, so any content is valid.
#[repr(C)]
struct Preamble {
    status: Status,
    control: RingControl,
    copy_queue: CopyQueue,
}

// A change here needs a new wire version.
const_assert_eq!(offset_of!(Preamble, status), 0);
const_assert_eq!(offset_of!(Preamble, copy_queue), 384);
const_assert_eq!(size_of::<Preamble>(), 3072);

/// One side's shared memory for one peer: the ring that it writes, and the copy queue to which it
/// posts its gets.
#[derive(Debug, Clone)]
pub(crate) struct Segment {
    /// The mapping's address, kept here to save the fast path a load.
    preamble: NonNull<Preamble>,
    capacity: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointer is into the mapping, which any thread may use.
unsafe impl Send for Segment {}

impl Segment {
    pub(crate) const CAPACITIES: RangeInclusive<usize> = 8 << 10..=64 << 20;

    /// A segment with an empty ring of `capacity` bytes, and the descriptor for the peer.
    pub(crate) fn create(capacity: usize) -> Result<(Self, OwnedFd)> {
        let (mapping, fd) = Mapping::create(Self::size(capacity)?)?;
        Ok((Self::new(mapping, capacity), fd))
    }

    /// The segment that a peer made.
    pub(crate) fn adopt(fd: BorrowedFd<'_>, capacity: usize) -> Result<Self> {
        Ok(Self::new(Mapping::adopt(fd, Self::size(capacity)?)?, capacity))
    }

    fn new(mapping: Mapping, capacity: usize) -> Self {
        Self { preamble: mapping.base().cast(), capacity, _mapping: Arc::new(mapping) }
    }

    fn size(capacity: usize) -> Result<usize> {
        if capacity.is_power_of_two() && Self::CAPACITIES.contains(&capacity) {
            return Ok(size_of::<Preamble>() + ring::footprint(capacity));
        }
        Err(Error::new(ErrorKind::Protocol, format!("no ring has {capacity} bytes")))
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    fn preamble(&self) -> &Preamble {
        // SAFETY: the mapping is aligned, long enough and alive, and any content is valid.
        unsafe { self.preamble.as_ref() }
    }

    pub(crate) fn status(&self) -> &Status {
        &self.preamble().status
    }

    #[inline]
    pub(crate) fn control(&self) -> &RingControl {
        &self.preamble().control
    }

    #[inline]
    pub(crate) fn copy_queue(&self) -> &CopyQueue {
        &self.preamble().copy_queue
    }

    /// The header of the record at `position`.
    #[inline]
    pub(crate) fn header(&self, position: u64) -> &AtomicU64 {
        let offset = position as usize & (self.capacity - ring::SLOT);
        // SAFETY: the mask leaves an aligned offset inside the ring, which follows the preamble.
        unsafe { self.preamble.add(1).byte_add(offset).cast().as_ref() }
    }

    /// The payload of the record at `position`, with room for [`ring::longest`] bytes.
    #[inline]
    pub(crate) fn payload(&self, position: u64) -> *mut u8 {
        let offset = position as usize & (self.capacity - ring::SLOT);
        self.preamble.as_ptr().wrapping_add(1).cast::<u8>().wrapping_add(offset + ring::HEADER)
    }

    /// Claims the cache lines that lie wholly in `positions`: writes a zero to each, which takes it
    /// out of other cores' caches. A zero is never a valid stamp. If `positions` cross the first
    /// end of a lap after `origin`, the matching lines of the ring's spare room are claimed too.
    ///
    /// # Safety
    ///
    /// Nobody needs or is using the bytes at `positions`. If `positions` cross the end of that lap,
    /// the same holds for the record that runs on into the spare room there.
    pub(crate) unsafe fn claim(&self, origin: u64, positions: Range<u64>) {
        let from = positions.start.next_multiple_of(LINE as u64);
        let to = positions.end & !(LINE as u64 - 1);
        (from..to).step_by(LINE).for_each(|line| self.header(line).store(0, Relaxed));
        let lap = (origin + 1).next_multiple_of(self.capacity as u64);
        let spilt = |at: u64| (at.saturating_sub(lap) as usize).min(ring::longest(self.capacity));
        let spare = self.preamble.as_ptr().wrapping_add(1).cast::<u8>().wrapping_add(self.capacity);
        for offset in (spilt(from)..spilt(to)).step_by(LINE) {
            // SAFETY: the footprint has this room, and only the record that wraps at `lap` uses it.
            unsafe { spare.add(offset).write_volatile(0) };
        }
    }
}
