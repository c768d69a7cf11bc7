//! The queue through which a worker sends to itself, by the same protocols as to anyone else.

use btl::{Kind, Limits, SendError};
use bytemuck::bytes_of;

use super::DATA_HEADER;
use crate::bytes::split;
use crate::error::OutOfMemory;

/// Small enough that a fragment is still in the cache when it is copied out.
const WINDOW: usize = 16 << 10;

#[derive(Debug, Default)]
pub(crate) struct Loopback {
    /// Records: a length and a kind, then the packet.
    bytes: Vec<u8>,
    read: usize,
}

impl Loopback {
    pub(crate) fn limits() -> Limits {
        let mut limits = Limits::new(WINDOW + DATA_HEADER);
        (limits.fragment, limits.eager) = (WINDOW, usize::MAX);
        limits
    }

    /// Takes all the memory that the queue can need: a window that is nearly full, and a record.
    pub(crate) fn prepare(&mut self) -> Result<(), OutOfMemory> {
        let most = WINDOW + size_of::<[u32; 2]>() + Self::limits().max_message;
        Ok(self.bytes.try_reserve_exact(most - self.bytes.len())?)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.read == self.bytes.len()
    }

    /// Starts a record, whose `len` bytes the caller must append to the vector.
    fn begin(&mut self, kind: Kind, len: usize) -> Result<&mut Vec<u8>, SendError> {
        if self.is_empty() {
            self.bytes.clear();
            self.read = 0;
        } else if self.bytes.len() >= WINDOW {
            return Err(SendError::Busy);
        }
        self.bytes.extend_from_slice(bytes_of(&[len as u32, kind.0.into()]));
        Ok(&mut self.bytes)
    }

    #[inline(never)]
    pub(crate) fn send(&mut self, kind: Kind, head: &[u8], body: &[u8]) -> Result<(), SendError> {
        let bytes = self.begin(kind, head.len() + body.len())?;
        bytes.extend_from_slice(head);
        bytes.extend_from_slice(body);
        Ok(())
    }

    pub(crate) fn send_with(
        &mut self,
        kind: Kind,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), SendError> {
        let bytes = self.begin(kind, len)?;
        let start = bytes.len();
        bytes.resize(start + len, 0);
        fill(&mut bytes[start..]);
        Ok(())
    }

    /// Drops what is queued, as any transport would. A message whose first fragment came out after
    /// this would never get its rest.
    pub(crate) fn disconnect(&mut self) {
        self.read = self.bytes.len();
    }

    pub(crate) fn poll(&mut self) -> Option<(Kind, &[u8])> {
        let ([len, kind], rest) = split::<[u32; 2]>(&self.bytes[self.read..])?;
        self.read += size_of::<[u32; 2]>() + len as usize;
        Some((Kind(kind as u8), &rest[..len as usize]))
    }
}
