//! Helping with a peer's gets, on the side that owns the data.

use std::ops::Range;
use std::{ptr, slice};

use btl::{Peer, copy};

use super::copy_queue::CopyQueue;
use super::cross_memory::Direction;
use super::exposures::{Exposures, HELPER_ID};
use super::stall::FALLBACK_SHARE;
use super::{DeclineReason, LONGEST_SHARE, PIECE_HEAD, Provider};
use crate::connection::Connection;
use crate::control::waker::Waker;
use crate::counters::Counters;
use crate::cpu::stream;
use crate::ring::{self, Writer};
use crate::stores::LONG;

/// The most bytes in one piece (one record) of a staged share, and the most pieces in a share.
const LONGEST_PIECE: usize = 32 << 10;
const MOST_PIECES: usize = 4;

/// The length of a full piece in this ring, and how many pieces fit while leaving room for a
/// message.
fn room(writer: &mut Writer) -> (usize, usize) {
    let piece = LONGEST_PIECE.min(ring::longest(writer.segment().capacity()) - PIECE_HEAD);
    (piece, writer.room_for(PIECE_HEAD + piece).min(MOST_PIECES))
}

/// Whether `help` would get anything done now, or after a short wait.
pub(super) fn can_help(connection: &Connection, writer: &mut Writer) -> bool {
    let Some(copy_queue) = connection.remote.as_ref().map(|remote| remote.segment.copy_queue())
    else {
        return false;
    };
    connection.transfers.readable_regions > 0
        && copy_queue.wants_help()
        && !copy_queue.write_gate.is_closed()
        && (connection.transfers.pid_check.is_some()
            || copy_queue.is_staged() && room(writer).1 > 0)
}

impl Provider {
    /// Copies one share of the peer's gets. Returns true if it wrote to a ring that may be parked.
    pub(super) fn help(
        &mut self,
        peer: Peer,
        connection: &mut Connection,
        writer: &mut Writer,
        waker: &mut Waker,
        counters: &mut Counters,
    ) -> bool {
        let Some(copy_queue) = connection.remote.as_ref().map(|remote| remote.segment.copy_queue())
        else {
            return false;
        };
        let mut may_be_parked = false;
        match copy_queue.is_staged().then(|| room(writer)) {
            Some((piece, pieces @ 1..)) => {
                connection.transfers.ring_stall.reset();
                let Some(share) = copy_queue.take_helper_share((piece * pieces) as u64) else {
                    return false;
                };
                let staged = share.clone().step_by(piece).try_for_each(|start| {
                    let range = start..share.end.min(start + piece as u64);
                    may_be_parked |=
                        stage(&self.exposures, peer, copy_queue, &range, writer, counters)?;
                    Ok::<_, DeclineReason>(())
                });
                staged.iter().for_each(|()| copy_queue.note_staged(share.end));
                copy_queue.finish_helper_share(staged.is_ok());
                counters.shares_returned += u64::from(staged.is_err());
            }
            Some(_) if !connection.transfers.ring_stall.has_expired() => return false,
            Some(_) => self.write_directly(peer, connection, FALLBACK_SHARE, counters),
            None => self.write_directly(peer, connection, LONGEST_SHARE, counters),
        }
        connection.wake_if_asleep(waker, counters);
        may_be_parked
    }

    fn write_directly(
        &mut self,
        peer: Peer,
        connection: &mut Connection,
        most: u64,
        counters: &mut Counters,
    ) {
        let (Some(remote), transfers) = (&connection.remote, &mut connection.transfers) else {
            return;
        };
        let (Some(pid), Some(pid_check)) = (transfers.pid, &mut transfers.pid_check) else {
            return;
        };
        let (copy_queue, batch) = (remote.segment.copy_queue(), &mut self.scratch.batch);
        if pid_check.check(pid, batch).is_err() {
            counters.shares_returned += 1;
            transfers.pid_check = None;
            return;
        }
        if !copy_queue.write_gate.enter(HELPER_ID) {
            return;
        }
        if let Some(share) = copy_queue.take_helper_share(most) {
            batch.clear();
            let planned = each_part(&self.exposures, peer, copy_queue, &share, |part| {
                batch.push(part.source, part.target, part.len);
            });
            // SAFETY: the sources are exposed, and the peer keeps the targets that it posted until
            // we have finished the share or left the write gate.
            let outcome = planned.and_then(|()| unsafe { batch.run(pid, Direction::Write) });
            copy_queue.finish_helper_share(outcome.is_ok());
            counters.bytes_helped += outcome.map_or(0, |()| share.end - share.start);
            counters.shares_returned += u64::from(outcome.is_err());
            transfers.pid_check.take_if(|_| outcome == Err(DeclineReason::Denied));
        }
        copy_queue.write_gate.leave();
    }
}

/// The part of one get that lies in a range of the stream.
struct Part {
    /// The part's offset from the start of that range.
    offset: u64,
    source: u64,
    target: u64,
    len: u64,
}

/// Visits the parts of `range`, each checked against our exposures, and requires them to fill it.
fn each_part(
    exposures: &Exposures,
    peer: Peer,
    copy_queue: &CopyQueue,
    range: &Range<u64>,
    mut visit: impl FnMut(Part),
) -> Result<(), DeclineReason> {
    let mut bytes = 0;
    for entry in copy_queue.entries(range) {
        let Some((skip, len)) = entry.part(range) else { continue };
        let source = exposures.source(peer, entry.exposure, entry.offset, entry.len)? + skip;
        let offset = entry.start + skip - range.start;
        visit(Part { offset, source, target: entry.into.wrapping_add(skip), len });
        bytes += len;
    }
    (bytes == range.end - range.start).then_some(()).ok_or(DeclineReason::Key)
}

/// Sends `range` of the stream as one piece. Returns true if the ring may be parked.
fn stage(
    exposures: &Exposures,
    peer: Peer,
    copy_queue: &CopyQueue,
    range: &Range<u64>,
    writer: &mut Writer,
    counters: &mut Counters,
) -> Result<bool, DeclineReason> {
    let len = PIECE_HEAD + (range.end - range.start) as usize;
    assert!(writer.fits(len), "the share was cut to the room");
    let streamed = len >= LONG && writer.begin_long();
    let payload = writer.segment().payload(writer.position());
    // SAFETY: the record fits, and is ours until it is published.
    unsafe { payload.cast::<u64>().write(range.start) };
    each_part(exposures, peer, copy_queue, range, |Part { offset, source, len, .. }| {
        let (source, len) = (ptr::with_exposed_provenance(source as usize), len as usize);
        // SAFETY: the source is exposed, and the part lies within `range` and so the record.
        let (to, from) = unsafe {
            let target = payload.add(PIECE_HEAD + offset as usize);
            (slice::from_raw_parts_mut(target, len), slice::from_raw_parts(source, len))
        };
        if streamed { stream(to, from) } else { copy(to, from) }
    })?;
    counters.bytes_staged += range.end - range.start;
    counters.streamed_records += u64::from(streamed);
    Ok(writer.publish_piece(len))
}
