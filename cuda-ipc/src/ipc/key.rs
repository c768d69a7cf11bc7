//! What a receiver needs to copy from an exposed region.

use std::ops::Range;

use btl::Note;
use bytemuck::{Pod, Zeroable};

use crate::negotiation::Offer;

/// Follows the [`Offer`] in a key. Only the same host reads it, so it is in native byte order.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct IpcKey {
    /// Names the exporting process. Its process id will not do, across PID namespaces.
    pub(super) process: u64,
    pub(super) handle: [u8; 64],
    /// The allocation, at the exporter's addresses.
    pub(super) allocation: Extent,
    pub(super) buffer_id: u64,
    /// The region, from the allocation's start: a handle always opens at that.
    pub(super) region: Extent,
    pub(super) frees: Frees,
}

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Extent {
    pub(super) start: u64,
    pub(super) len: u64,
}

/// The exported allocations that their owner has found freed. Memory that a peer has mapped does
/// not return to the GPU until the peer closes it.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frees {
    pub(super) count: u64,
    pub(super) latest: Extent,
}

const _: () =
    assert!(size_of::<IpcKey>() == 136 && Offer::LEN + size_of::<IpcKey>() <= Note::CAPACITY);

impl Extent {
    pub(super) fn new(start: usize, len: usize) -> Self {
        Self { start: start as u64, len: len as u64 }
    }

    /// The range, if it ends no later than `limit`.
    pub(super) fn within(self, limit: u64) -> Option<Range<u64>> {
        self.start.checked_add(self.len).filter(|&end| end <= limit).map(|end| self.start..end)
    }
}

impl IpcKey {
    pub(super) fn behind(&self, offer: &Offer) -> Note {
        let mut bytes = [0; Offer::LEN + size_of::<Self>()];
        bytes[..Offer::LEN].copy_from_slice(&offer.to_bytes());
        bytes[Offer::LEN..].copy_from_slice(bytemuck::bytes_of(self));
        Note::new(&bytes).expect("checked at compile time")
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(bytes).ok()
    }

    /// Where `len` bytes at `offset` in the region lie in the allocation, if they do.
    pub(super) fn locate(&self, offset: u64, len: usize) -> Option<usize> {
        let region = self.region.within(self.allocation.len)?;
        let part = Extent { start: offset, len: len as u64 }.within(self.region.len)?;
        usize::try_from(region.start + part.start).ok()
    }
}
