//! Moving transfers on, by one bounded step for each poll.

use btl::{ErrorKind, Peer};

use super::exposures::{HELP, Key};
use super::remote::Direction;
use super::{LONGEST_SHARE, Provider, Reason};
use crate::counters::Counters;
use crate::endpoint::SmBtl;
use crate::link::{Link, Phase, blame};

/// The peer has written nonsense on our board.
struct Corrupt;

impl SmBtl {
    /// Copies one share for the peer whose turn it is.
    pub(crate) fn advance_transfers(&mut self) {
        let Some(peer) = self.rma.active.pop_front() else { return };
        let Some(link) = self.links.get_mut(peer).filter(|link| link.phase == Phase::Up) else {
            return;
        };
        let outcome = self.rma.step(peer, link, &mut self.counters);
        link.transfers.listed = !link.transfers.is_idle();
        if link.transfers.listed {
            self.rma.active.push_back(peer);
        }
        if outcome.is_err() {
            self.fail(peer, blame(peer, ErrorKind::Protocol, "it corrupted a shared transfer"));
        }
    }

    /// Whether polling would get anything done. If not, whoever changes that wakes us.
    pub(crate) fn has_transfer_work(&self) -> bool {
        let mut links = self.rma.active.iter().filter_map(|&peer| self.links.get(peer));
        !self.rma.completions.is_empty()
            || links.any(|link| {
                let (board, transfers) = (link.ours.board(), &link.transfers);
                let getting = board.has_work() || transfers.gets.is_due(board.copied());
                let putting = !transfers.puts.is_empty() && link.theirs.is_some();
                link.phase == Phase::Up && (getting || putting || can_help(link))
            })
    }

    /// Fails the transfers of a peer that will never write to us again.
    pub(crate) fn abandon_transfers(&mut self, link: &mut Link) {
        let puts = link.transfers.puts.drain(..).map(|put| put.token);
        for token in link.transfers.gets.abandon().chain(puts) {
            self.rma.complete(token, Err(Reason::Gone), &mut self.counters);
        }
    }
}

fn can_help(link: &Link) -> bool {
    let board = link.theirs.as_ref().map(|theirs| theirs.segment.board());
    link.transfers.is_helper() && board.is_some_and(|b| b.wants_help() && !b.door.is_shut())
}

impl Provider {
    /// Our own transfers come first: the peer can always finish its gets alone.
    fn step(
        &mut self,
        peer: Peer,
        link: &mut Link,
        counters: &mut Counters,
    ) -> Result<(), Corrupt> {
        let has_read = link.transfers.gets.len() > 0 && self.get(link, counters)?;
        if !link.transfers.puts.is_empty() {
            self.put(link, counters);
        } else if !has_read && can_help(link) {
            self.help(peer, link, counters);
        }
        Ok(())
    }

    /// Reads a share if one is left, says so, and completes the gets that are whole.
    fn get(&mut self, link: &mut Link, counters: &mut Counters) -> Result<bool, Corrupt> {
        let (board, transfers) = (link.ours.board(), &mut link.transfers);
        let share = board.claim(LONGEST_SHARE);
        if let (Some(share), Some(pid)) = (&share, transfers.pid) {
            counters.bytes_read += transfers.gets.read(pid, share, &mut self.scratch);
        }
        let copied = board.copied();
        if copied > transfers.gets.posted_end() {
            return Err(Corrupt);
        }
        while let Some((token, outcome)) = transfers.gets.complete(copied) {
            transfers.learn(outcome);
            self.complete(token, outcome, counters);
        }
        transfers.gets.post(board);
        Ok(share.is_some())
    }

    /// Writes a share of the peer's gets.
    fn help(&mut self, peer: Peer, link: &mut Link, counters: &mut Counters) {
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
        if let Some(share) = board.offer_help(LONGEST_SHARE) {
            batch.clear();
            let mut bytes = 0;
            let planned = board.jobs(&share).try_for_each(|job| {
                let Some((skip, len)) = job.part(&share) else { return Ok(()) };
                let source = self.exposures.source(peer, job.exposure, job.offset, job.len)?;
                batch.push(source + skip, job.into.wrapping_add(skip), len);
                bytes += len;
                Ok(())
            });
            // SAFETY: the sources are exposed, and the peer keeps the targets that it posted
            // until we have finished with the share or come out of the door.
            let outcome = planned.and_then(|()| unsafe { batch.run(pid, Direction::Write) });
            let written = outcome.is_ok() && bytes == share.end - share.start;
            board.finish_help(written);
            counters.bytes_helped += if written { bytes } else { 0 };
            counters.shares_returned += u64::from(!written);
            transfers.identification.take_if(|_| outcome == Err(Reason::Denied));
        }
        board.door.leave();
        link.nudge(counters);
    }

    /// Writes the next share of the oldest put.
    fn put(&mut self, link: &mut Link, counters: &mut Counters) {
        let (Some(theirs), transfers) = (&link.theirs, &mut link.transfers) else { return };
        let (Some(pid), Some(put)) = (transfers.pid, transfers.puts.front_mut()) else { return };
        let (door, batch) = (&theirs.segment.board().door, &mut self.scratch.batch);
        let len = put.len.min(LONGEST_SHARE);
        let mut outcome = Err(Reason::Gone);
        if door.enter(put.key.errand()) {
            outcome = batch.fetch::<Key>(pid, put.key.seal).and_then(|seal| {
                if seal != put.key {
                    return Err(Reason::Key);
                }
                // SAFETY: the source is that of an unfinished put. The seal shows the target to
                // be exposed, and its withdrawal waits until we have come out of the door.
                unsafe { batch.clear().push(put.from, put.to, len).run(pid, Direction::Write) }
            });
            door.leave();
        }
        counters.bytes_put += outcome.map_or(0, |()| len);
        (put.from, put.to, put.len) = (put.from + len, put.to + len, put.len - len);
        if outcome.is_err() || put.len == 0 {
            self.complete(put.token, outcome, counters);
            transfers.puts.pop_front();
            transfers.learn(outcome);
        }
    }
}
