//! Buffered sends, which copy into space that the user has attached.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use super::enqueue;
use crate::buffer::Buf;
use crate::protocol::Core;
use crate::requests::{Id, Ticket};
use crate::{Dest, Error, Result};

/// The attached buffer, used as a circular queue of whole messages, as in MPI's model of it.
#[derive(Default)]
pub(crate) struct Attached {
    bytes: Option<Vec<u8>>,
    /// Oldest first.
    sends: VecDeque<(Range<usize>, Id)>,
    /// A send that did not end while a later one waited for its space.
    stuck: Option<Id>,
}

impl Attached {
    /// Attaches `bytes`, or hands them back if a buffer is attached already.
    pub(crate) fn attach(&mut self, bytes: Vec<u8>) -> Option<Vec<u8>> {
        if self.bytes.is_some() { Some(bytes) } else { self.bytes.replace(bytes) }
    }

    /// Once no send uses the attached buffer, takes it off, if there is one.
    pub(crate) fn detach(&mut self, core: &Core) -> Option<Option<Vec<u8>>> {
        self.reclaim(core);
        self.sends.is_empty().then(|| self.bytes.take())
    }

    fn capacity(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::len)
    }

    /// Frees the space of the oldest sends, as far as they are over.
    fn reclaim(&mut self, core: &Core) {
        let is_over = |(_, id): &(_, Id)| core.requests.is_done(Ticket::in_flight(*id));
        while self.sends.front().is_some_and(is_over) {
            self.sends.pop_front();
        }
    }

    /// Where `len` bytes would go.
    pub(crate) fn find_space(&mut self, core: &Core, len: usize) -> Option<usize> {
        self.reclaim(core);
        let (Some((oldest, _)), Some((newest, _))) = (self.sends.front(), self.sends.back()) else {
            return (len <= self.capacity()).then_some(0);
        };
        if newest.start < oldest.start {
            (len <= oldest.start - newest.end).then_some(newest.end)
        } else if len <= self.capacity() - newest.end {
            Some(newest.end)
        } else {
            (len <= oldest.start).then_some(0)
        }
    }

    /// The send to wait for before `len` bytes can fit, if waiting may be of use.
    pub(crate) fn send_in_the_way(&mut self, core: &Core, len: usize) -> Option<Id> {
        let must_wait = self.find_space(core, len).is_none() && len <= self.capacity();
        self.sends.front().map(|&(_, id)| id).filter(|&id| must_wait && self.stuck != Some(id))
    }

    /// Spares later sends the wait for `id`, which has been in vain.
    pub(crate) fn mark_stuck(&mut self, id: Id) {
        self.stuck = Some(id);
    }

    /// Copies a message, and queues a send of the copy that nobody waits for.
    ///
    /// # Safety
    ///
    /// `buf` is readable during this call, and the send has been located and checked. `self` outlives
    /// the rails.
    pub(crate) unsafe fn send(&mut self, core: &mut Core, dest: Dest, buf: Buf) -> Result<()> {
        let (len, attached) = (buf.len, self.capacity());
        let start =
            self.find_space(core, len).ok_or(Error::NoBufferSpace { needed: len, attached })?;
        self.sends.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let base = self.bytes.as_mut().map_or(std::ptr::dangling_mut(), Vec::as_mut_ptr);
        let address = base.wrapping_add(start);
        // SAFETY: the range is inside the attached buffer, and no other send is using it. The
        // caller vouches for `buf`.
        unsafe { core.rma.read_all(buf, slice::from_raw_parts_mut(address, len)) }?;
        // SAFETY: the buffer is not detached, nor the range reused, until the send is done.
        let id = unsafe { enqueue(core, dest, Buf::host(address, len)) }?;
        core.requests.abandon(id, || Box::new(()));
        if len > 0 {
            self.sends.push_back((start..start + len, id));
        }
        Ok(())
    }
}
