//! Stands in for the crate's `segment` module: a tiny ring in which loom sees every access.

use std::ops::Range;
use std::sync::Arc;

use loom::cell::UnsafeCell;

use super::super::ring::{LINE, RingControl, SLOT};
use super::super::sync::AtomicU64;
use super::super::sync::Ordering::Relaxed;

pub(crate) const CAPACITY: usize = 8 * SLOT;

#[derive(Debug, Default)]
struct Memory {
    control: RingControl,
    headers: [AtomicU64; CAPACITY / SLOT],
    payloads: [Plain; CAPACITY / SLOT],
}

/// Ordinary memory. Loom fails the model if two accesses to it race.
#[derive(Debug, Default)]
pub(crate) struct Plain(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and panics before any racing access.
unsafe impl Sync for Plain {}

impl Plain {
    pub(crate) fn read(&self) -> u64 {
        // SAFETY: see above.
        self.0.with(|word| unsafe { *word })
    }

    pub(crate) fn write(&self, value: u64) {
        // SAFETY: see above.
        self.0.with_mut(|word| unsafe { *word = value });
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Segment(Arc<Memory>);

impl Segment {
    pub(crate) fn capacity(&self) -> usize {
        CAPACITY
    }

    pub(crate) fn control(&self) -> &RingControl {
        &self.0.control
    }

    pub(crate) fn header(&self, position: u64) -> &AtomicU64 {
        &self.0.headers[position as usize % CAPACITY / SLOT]
    }

    pub(crate) fn payload(&self, position: u64) -> &Plain {
        &self.0.payloads[position as usize % CAPACITY / SLOT]
    }

    /// Writes each line's payload too, so that loom notices anybody else who is using it.
    pub(crate) unsafe fn claim(&self, _origin: u64, positions: Range<u64>) {
        let lines = positions.start.div_ceil(LINE as u64)..positions.end / LINE as u64;
        for position in lines.map(|line| line * LINE as u64) {
            self.header(position).store(0, Relaxed);
            self.payload(position).write(0);
        }
    }
}
