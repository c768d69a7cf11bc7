//! Buffered sends, which copy into space that the user has attached.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use super::Engine;
use super::op::Id;
use super::send::Awaited;
use super::ticket::Ticket;
use crate::buffer::Buf;
use crate::envelope::Mode;
use crate::matching::Key;
use crate::{Dest, Error, Result};

/// The attached buffer, used as a circular queue of whole messages, as in MPI's model of it.
pub(super) struct Attached {
    bytes: Vec<u8>,
    /// Oldest first.
    sends: VecDeque<(Range<usize>, Id)>,
    /// A send that did not end while a later one waited for its space.
    stuck: Option<Id>,
}

impl Attached {
    /// Where `len` bytes would go.
    fn place(&self, len: usize) -> Option<usize> {
        let (Some((oldest, _)), Some((newest, _))) = (self.sends.front(), self.sends.back()) else {
            return (len <= self.bytes.len()).then_some(0);
        };
        if newest.start < oldest.start {
            (len <= oldest.start - newest.end).then_some(newest.end)
        } else if len <= self.bytes.len() - newest.end {
            Some(newest.end)
        } else {
            (len <= oldest.start).then_some(0)
        }
    }
}

impl Engine {
    /// Attaches `bytes`, or hands them back if a buffer is attached already.
    pub(crate) fn attach(&mut self, bytes: Vec<u8>) -> Option<Vec<u8>> {
        if self.attached.is_some() {
            return Some(bytes);
        }
        self.attached = Some(Attached { bytes, sends: VecDeque::new(), stuck: None });
        None
    }

    /// Once no send uses the attached buffer, takes it off, if there is one.
    pub(crate) fn detach(&mut self) -> Option<Option<Vec<u8>>> {
        self.reclaim();
        let idle = self.attached.as_ref().is_none_or(|attached| attached.sends.is_empty());
        idle.then(|| self.attached.take().map(|attached| attached.bytes))
    }

    /// Frees the space of the oldest sends, as far as they are over.
    fn reclaim(&mut self) {
        while let Some(&(_, id)) = self.attached.as_ref().and_then(|it| it.sends.front())
            && self.redeem(id).is_some()
        {
            self.attached.as_mut().map(|attached| attached.sends.pop_front());
        }
    }

    /// The send to wait for before `len` bytes can fit, if waiting may be of use.
    pub(crate) fn send_in_the_way(&mut self, len: usize) -> Option<Id> {
        if self.find_space(len).is_some() {
            return None;
        }
        let attached = self.attached.as_ref().filter(|attached| len <= attached.bytes.len())?;
        attached.sends.front().map(|&(_, id)| id).filter(|&id| attached.stuck != Some(id))
    }

    /// Spares later sends the wait for `id`, which has been in vain.
    pub(crate) fn mark_stuck(&mut self, id: Id) {
        if let Some(attached) = &mut self.attached {
            attached.stuck = Some(id);
        }
    }

    fn find_space(&mut self, len: usize) -> Option<usize> {
        self.reclaim();
        self.attached.as_ref()?.place(len)
    }

    /// # Safety
    ///
    /// `buf` is readable during this call, and has been located and checked.
    pub(super) unsafe fn send_buffered(&mut self, key: Key, buf: Buf) -> Result<Ticket> {
        let (dest, len) = (Dest { key, mode: Mode::Standard }, buf.len);
        let done = Ticket::sent(key, len);
        if len == 0 {
            // SAFETY: there are no bytes to keep valid.
            if let Some(id) = unsafe { self.queue_send(dest, Buf::EMPTY, Awaited::Never) }?.id() {
                self.abandon(id, || Box::new(()));
            }
            return Ok(done);
        }
        let start = self.attempt(|engine| engine.find_space(len));
        let (Some(start), Some(attached)) = (start, &mut self.attached) else {
            let attached = self.attached.as_ref().map_or(0, |attached| attached.bytes.len());
            return Err(Error::NoBufferSpace { needed: len, attached });
        };
        attached.sends.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let address = attached.bytes.as_mut_ptr().wrapping_add(start);
        // SAFETY: the range is inside the attached buffer, and no other send is using it. The
        // caller vouches for `buf`.
        unsafe { self.state.copy_out(buf, slice::from_raw_parts_mut(address, len)) }?;
        // SAFETY: the buffer is not detached, nor the range reused, until the send is over.
        let ticket = unsafe { self.queue_send(dest, Buf::host(address, len), Awaited::Never) }?;
        if let (Some(id), Some(attached)) = (ticket.id(), &mut self.attached) {
            attached.sends.push_back((start..start + len, id));
            self.state.stop_watching(id);
        }
        Ok(done)
    }
}
