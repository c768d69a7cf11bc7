//! Helping with a peer's gets, on the side that owns the data.

use std::ops::Range;
use std::{ptr, slice};

use btl::{Peer, copy};

use super::board::Board;
use super::exposures::{Exposures, HELP};
use super::remote::Direction;
use super::strategy::STOPGAP_SHARE;
use super::{LONGEST_SHARE, PIECE_HEAD, Provider, Reason};
use crate::counters::Counters;
use crate::cpu::stream;
use crate::link::Link;
use crate::ring::{self, Writer};
use crate::stores::LONG;
use crate::waker::Waker;

/// The most in one record of a staged share, and the most records in a share.
const PIECE: usize = 32 << 10;
const PIECES: usize = 4;

/// The length of a full piece in this ring, and how many there is room for. Messages come first.
fn room(writer: &mut Writer) -> (usize, usize) {
    let piece = PIECE.min(ring::longest(writer.segment().capacity()) - PIECE_HEAD);
    (piece, writer.room_for(PIECE_HEAD + piece).min(PIECES))
}

/// Whether `help` would get anything done now, or after a short wait.
pub(super) fn can_help(link: &Link, writer: &mut Writer) -> bool {
    let Some(board) = link.theirs.as_ref().map(|theirs| theirs.segment.board()) else {
        return false;
    };
    link.transfers.offered > 0
        && board.wants_help()
        && !board.door.is_shut()
        && (link.transfers.identification.is_some() || board.is_staged() && room(writer).1 > 0)
}

impl Provider {
    /// Copies a share of the peer's gets, and says whether it is still to be announced.
    pub(super) fn help(
        &mut self,
        peer: Peer,
        link: &mut Link,
        writer: &mut Writer,
        waker: &mut Waker,
        counters: &mut Counters,
    ) -> bool {
        let Some(board) = link.theirs.as_ref().map(|theirs| theirs.segment.board()) else {
            return false;
        };
        let mut announce = false;
        match board.is_staged().then(|| room(writer)) {
            Some((piece, pieces @ 1..)) => {
                link.transfers.patience_for_room.renew();
                let Some(share) = board.offer_help((piece * pieces) as u64) else { return false };
                let staged = share.clone().step_by(piece).try_for_each(|start| {
                    let range = start..share.end.min(start + piece as u64);
                    announce |= stage(&self.exposures, peer, board, &range, writer, counters)?;
                    Ok::<_, Reason>(())
                });
                staged.iter().for_each(|()| board.note_staged(share.end));
                board.finish_help(staged.is_ok());
                counters.shares_returned += u64::from(staged.is_err());
            }
            Some(_) if !link.transfers.patience_for_room.is_exhausted() => return false,
            Some(_) => self.write_directly(peer, link, STOPGAP_SHARE, counters),
            None => self.write_directly(peer, link, LONGEST_SHARE, counters),
        }
        link.wake_if_asleep(waker, counters);
        announce
    }

    fn write_directly(&mut self, peer: Peer, link: &mut Link, most: u64, counters: &mut Counters) {
        let (Some(theirs), transfers) = (&link.theirs, &mut link.transfers) else { return };
        let (Some(pid), Some(identification)) = (transfers.pid, &mut transfers.identification)
        else {
            return;
        };
        let (board, batch) = (theirs.segment.board(), &mut self.scratch.batch);
        if identification.check(pid, batch).is_err() {
            counters.shares_returned += 1;
            transfers.identification = None;
            return;
        }
        if !board.door.enter(HELP) {
            return;
        }
        if let Some(share) = board.offer_help(most) {
            batch.clear();
            let planned = each_part(&self.exposures, peer, board, &share, |part| {
                batch.push(part.source, part.target, part.len);
            });
            // SAFETY: the sources are exposed, and the peer keeps the targets that it posted
            // until we have finished with the share or come out of the door.
            let outcome = planned.and_then(|()| unsafe { batch.run(pid, Direction::Write) });
            board.finish_help(outcome.is_ok());
            counters.bytes_helped += outcome.map_or(0, |()| share.end - share.start);
            counters.shares_returned += u64::from(outcome.is_err());
            transfers.identification.take_if(|_| outcome == Err(Reason::Denied));
        }
        board.door.leave();
    }
}

/// What one get has in common with a range of the stream.
struct Part {
    /// From the start of that range.
    offset: u64,
    source: u64,
    target: u64,
    len: u64,
}

/// Visits the parts of `range`, each checked against our exposures, and requires them to fill it.
fn each_part(
    exposures: &Exposures,
    peer: Peer,
    board: &Board,
    range: &Range<u64>,
    mut visit: impl FnMut(Part),
) -> Result<(), Reason> {
    let mut bytes = 0;
    for job in board.jobs(range) {
        let Some((skip, len)) = job.part(range) else { continue };
        let source = exposures.source(peer, job.exposure, job.offset, job.len)? + skip;
        let offset = job.start + skip - range.start;
        visit(Part { offset, source, target: job.into.wrapping_add(skip), len });
        bytes += len;
    }
    (bytes == range.end - range.start).then_some(()).ok_or(Reason::Key)
}

/// Sends `range` of the stream as one record, and says whether that is still to be announced.
fn stage(
    exposures: &Exposures,
    peer: Peer,
    board: &Board,
    range: &Range<u64>,
    writer: &mut Writer,
    counters: &mut Counters,
) -> Result<bool, Reason> {
    let len = PIECE_HEAD + (range.end - range.start) as usize;
    assert!(writer.fits(len), "the share was cut to the room");
    let streamed = len >= LONG && writer.begin_long();
    let payload = writer.segment().payload(writer.position());
    // SAFETY: the record fits, and is ours until it is published.
    unsafe { payload.cast::<u64>().write(range.start) };
    each_part(exposures, peer, board, range, |Part { offset, source, len, .. }| {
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
