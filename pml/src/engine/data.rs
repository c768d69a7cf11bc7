//! Moving bytes between users' buffers and packets: by plain copy, by convertor, or staged through
//! a [`Memory`].
//!
//! Every `unsafe` block here rests on the promise made when the operation started: its [`Buf`] is
//! valid until it is over.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::{slice, thread};

use btl::{Kind, Memory, Region, SendError, Staged};

use super::op::{Id, Op};
use super::transports::LinkId;
use super::wire::{BROKEN, PIECE_HEAD};
use super::{Engine, State};
use crate::buffer::{Buf, ConvertError, Place};
use crate::{Error, Result};

/// Staged copies in flight: reads for each send, and writes in all.
const READS: usize = 4;
const WRITES: usize = 8;

/// How to send the next piece of a message.
pub(super) struct Piece<'a> {
    pub(super) link: LinkId,
    pub(super) kind: Kind,
    pub(super) head: &'a [u8],
    /// The most payload in one packet.
    pub(super) most: usize,
    /// The offset at which the send is over.
    pub(super) end: usize,
}

/// Runs a user's convertor. Its error, or what it panicked with, is gone before this returns.
fn convert(call: impl FnOnce() -> Result<(), ConvertError>) -> Result<()> {
    let call = AssertUnwindSafe(|| call().map_err(|error| error.to_string()));
    let outcome = catch_unwind(call).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(format!("it panicked: {text}"))
    });
    outcome.map_err(|message| Error::Convertor { message })
}

fn mark_broken(head: &mut [u8]) {
    *head.last_chunk_mut().expect("a head ends in a word") = BROKEN.to_ne_bytes();
}

fn wait_for(copy: &mut dyn Staged) -> Result<&[u8]> {
    while copy.poll().is_pending() {
        thread::yield_now();
    }
    match copy.poll() {
        Poll::Ready(outcome) => outcome.map_err(Error::buffer),
        Poll::Pending => Err(Error::buffer("a finished copy started again")),
    }
}

impl Op {
    /// The buffer's first `len` bytes, unless it has a convertor.
    pub(super) fn region<'a>(
        &self,
        memory: Option<&'a Arc<dyn Memory>>,
        len: usize,
    ) -> Option<Region<'a>> {
        match self.buf.place {
            Place::Host(address) => Some(Region::host(address, len)),
            Place::Foreign(address) => Some(Region::foreign(address, len, memory?)),
            _ => None,
        }
    }

    /// Keeps reads of foreign memory going up to `end`, and gives the staged bytes from `moved` on.
    fn staged(&mut self, memory: &dyn Memory, base: *mut u8, end: usize) -> Poll<Result<&[u8]>> {
        let (piece, moved) = (memory.piece().max(1), self.moved);
        let reads = &mut self.extra().reads;
        let starts = (moved - moved % piece..end).step_by(piece);
        for start in starts.take(READS).skip(reads.len()) {
            // SAFETY: the range is inside the buffer, and reads are dropped before the send ends.
            let read = unsafe { memory.read(base.wrapping_add(start), piece.min(end - start)) };
            reads.push_back(read.map_err(Error::buffer)?);
        }
        let bytes = ready!(reads[0].poll()).map_err(Error::buffer)?;
        let rest = bytes.get(moved % piece..).filter(|rest| !rest.is_empty());
        Poll::Ready(rest.ok_or_else(|| Error::buffer("a staged copy came up short")))
    }
}

impl Engine {
    /// Finds out what kind of memory a raw buffer is in.
    #[inline(always)]
    pub(crate) fn locate(&self, buf: Buf) -> Buf {
        let Place::Unknown(address) = buf.place else { return buf };
        let foreign = self.state.classifier.is_foreign(address);
        Buf { place: if foreign { Place::Foreign(address) } else { Place::Host(address) }, ..buf }
    }

    /// The buffer, if it is known to be in host memory without asking a driver.
    #[inline(always)]
    pub(super) fn on_host(&self, buf: Buf) -> Option<Buf> {
        match buf.place {
            Place::Host(address) => Some(Buf::host(address, buf.len)),
            Place::Unknown(address) if self.state.classifier.is_idle() => {
                Some(Buf::host(address, buf.len))
            }
            _ => None,
        }
    }

    /// Sends a send's next piece, and ends the send after the last. If the data cannot be
    /// produced, tells the receiver so, fails the send and returns `false`.
    pub(super) fn send_piece(&mut self, id: Id, piece: Piece<'_>) -> Result<bool, SendError> {
        let Piece { link, kind, head, most, end } = piece;
        let state = &mut self.state;
        let op = &mut state.ops[id];
        let (offset, mut len) = (op.moved, most.min(end - op.moved));
        match (op.buf.place, state.memory.as_deref()) {
            _ if op.error().is_some() => {
                let broken = &mut [0; PIECE_HEAD][..head.len()];
                broken.copy_from_slice(head);
                mark_broken(broken);
                self.transports.send(link, kind, broken, &[])?;
            }
            (Place::Host(address), _) => {
                // SAFETY: `end`, and so this range, is inside the buffer.
                let body = unsafe { slice::from_raw_parts(address.add(offset), len) };
                self.transports.send(link, kind, head, body)?;
            }
            (Place::Pack(convertor), _) => {
                self.transports.send_with(link, kind, head.len() + len, &mut |packet| {
                    let (front, body) = packet.split_at_mut(head.len());
                    front.copy_from_slice(head);
                    // SAFETY: the convertor is valid while the send lasts.
                    if let Err(error) = convert(|| unsafe { &*convertor }.pack(offset, body)) {
                        mark_broken(front);
                        op.set_error(error);
                    }
                })?;
            }
            (Place::Foreign(base), Some(memory)) => match op.staged(memory, base, end) {
                Poll::Pending => {
                    state.polling = true;
                    return Err(SendError::Busy);
                }
                Poll::Ready(Ok(bytes)) => {
                    len = len.min(bytes.len());
                    self.transports.send(link, kind, head, &bytes[..len])?;
                    if len == bytes.len() {
                        op.extra().reads.pop_front();
                        state.counters.staged_reads += 1;
                    }
                }
                Poll::Ready(Err(error)) => {
                    op.set_error(error);
                    return self.send_piece(id, piece);
                }
            },
            _ => unreachable!("the buffer was checked when the send started"),
        }
        state.stirred = true;
        if let Some(error) = op.error().cloned() {
            state.fail(id, error);
            return Ok(false);
        }
        op.moved += len;
        if op.moved == end {
            state.conclude(id);
        }
        Ok(true)
    }
}

impl State {
    /// Checks that a buffer in foreign memory can be used from end to end.
    pub(super) fn check_buffer(&self, buf: Buf) -> Result<()> {
        let Place::Foreign(address) = buf.place else { return Ok(()) };
        let known = |address| self.memory.as_ref().and_then(|memory| memory.classify(address));
        if known(address).is_some() && known(address.wrapping_add(buf.len - 1)).is_some() {
            return Ok(());
        }
        let len = buf.len;
        Err(Error::buffer(format!("{len} bytes at {address:p} are not all usable device memory")))
    }

    /// Copies all of a buffer into `out`, which is as long.
    ///
    /// # Safety
    ///
    /// `buf` is readable, and has been located and checked.
    pub(super) unsafe fn copy_out(&self, buf: Buf, out: &mut [u8]) -> Result<()> {
        match (buf.place, self.memory.as_deref()) {
            (Place::Host(address), _) => {
                // SAFETY: as the caller promises.
                out.copy_from_slice(unsafe { slice::from_raw_parts(address, buf.len) });
            }
            // SAFETY: as the caller promises.
            (Place::Pack(convertor), _) => convert(|| unsafe { &*convertor }.pack(0, out))?,
            (Place::Unpack { convertor, .. }, _) if !out.is_empty() => {
                // SAFETY: as the caller promises.
                convert(|| unsafe { &*convertor }.repack(0, out))?;
            }
            (Place::Unpack { .. }, _) => {}
            (Place::Foreign(base), Some(memory)) => {
                let piece = memory.piece().max(1);
                for (index, out) in out.chunks_mut(piece).enumerate() {
                    // SAFETY: the range is inside the buffer, and the read ends in this turn.
                    let read = unsafe { memory.read(base.wrapping_add(index * piece), out.len()) };
                    let mut read = read.map_err(Error::buffer)?;
                    let bytes = wait_for(&mut *read)?.get(..out.len());
                    out.copy_from_slice(
                        bytes.ok_or_else(|| Error::buffer("a staged copy came up short"))?,
                    );
                }
            }
            _ => unreachable!("the buffer was checked when the send started"),
        }
        Ok(())
    }

    /// Puts `data` at `offset` in a receive's buffer, as far as it fits. After an error, which
    /// the receive keeps, the rest is dropped.
    pub(super) fn deliver(&mut self, id: Id, offset: usize, data: &[u8]) {
        let op = &mut self.ops[id];
        if let Some(copy) = op.extra.as_mut().and_then(|extra| extra.copy.as_mut()) {
            copy[offset..][..data.len()].copy_from_slice(data);
        }
        let data = &data[..data.len().min(op.buf.len.saturating_sub(offset))];
        if data.is_empty() || op.error().is_some() {
            return;
        }
        let outcome = match op.buf.place {
            Place::Host(address) => {
                // SAFETY: the range was just cut to the buffer, which is not a transport's or ours.
                // It may not be initialised, but `copy` only writes to it.
                btl::copy(
                    unsafe { slice::from_raw_parts_mut(address.add(offset), data.len()) },
                    data,
                );
                Ok(())
            }
            Place::Unpack { convertor, .. } => {
                // The packet may be in another core's cache. These loads fetch its lines side by
                // side, where a convertor would wait for each in turn.
                black_box(data.iter().step_by(64).fold(0, |seen, byte| seen | byte));
                // SAFETY: the convertor is valid, and ours alone, while the receive lasts.
                let outcome = convert(|| unsafe { &mut *convertor }.unpack(offset, data));
                self.chores |= self.deferred.is_pending();
                outcome
            }
            Place::Foreign(base) => self.write_foreign(id, base.wrapping_add(offset), data),
            _ => unreachable!("the buffer was checked when the receive started"),
        };
        if let Err(error) = outcome {
            self.ops[id].set_error(error);
        }
    }

    fn write_foreign(&mut self, id: Id, to: *mut u8, data: &[u8]) -> Result<()> {
        self.prepare_to_settle()?;
        let memory = self.memory.clone().expect("the buffer was checked");
        let piece = memory.piece().max(1);
        for (index, data) in data.chunks(piece).enumerate() {
            // The packet is only lent, so it cannot wait for its turn anywhere else.
            while self.writes.len() >= WRITES {
                let _ = wait_for(&mut *self.writes[0].1);
                self.collect_writes();
            }
            // SAFETY: the range is inside the buffer, and `pending` keeps the receive from ending.
            let write = unsafe { memory.write(to.wrapping_add(index * piece), data) };
            self.writes.push_back((id, write.map_err(Error::buffer)?));
            self.ops[id].extra().pending += 1;
            self.counters.staged_writes += 1;
            self.chores = true;
        }
        Ok(())
    }

    pub(super) fn collect_writes(&mut self) {
        while let Some((id, write)) = self.writes.front_mut() {
            let Poll::Ready(outcome) = write.poll() else {
                self.polling = true;
                return;
            };
            let op = &mut self.ops[*id];
            if let Err(error) = outcome {
                op.set_error(Error::buffer(error));
            }
            op.extra().pending -= 1;
            self.writes.pop_front();
            self.stirred = true;
        }
    }
}
