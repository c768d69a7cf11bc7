//! Moving transfers on, by one bounded step for each poll.

use btl::{ErrorKind, Peer};

use super::exposures::Key;
use super::help::can_help;
use super::remote::Direction;
use super::{LONGEST_SHARE, PIECE_HEAD, Provider, Reason};
use crate::counters::Counters;
use crate::endpoint::SmBtl;
use crate::link::{Link, blame};
use crate::ring::Header;

/// The peer has written nonsense on our board.
struct Corrupt;

impl SmBtl {
    /// Copies one share for the peer whose turn it is.
    pub(crate) fn advance_transfers(&mut self) {
        let Some(peer) = self.rma.active.pop_front() else { return };
        // Only a link that is up has a writer.
        let (Some(link), Some(writer)) = (self.links.get_mut(peer), self.writers.get_mut(peer))
        else {
            return;
        };
        let (rma, counters) = (&mut self.rma, &mut self.counters);
        // Our own transfers come first: the peer can always finish its gets alone.
        let has_read =
            if link.transfers.gets.len() > 0 { rma.get(link, counters) } else { Ok(false) };
        let Ok(has_read) = has_read else {
            return self.fail(peer, blame(peer, ErrorKind::Protocol, "it corrupted a transfer"));
        };
        let mut announce = false;
        if !link.transfers.puts.is_empty() {
            rma.put(link, counters);
        } else if !has_read && can_help(link, writer) {
            announce = rma.help(peer, link, writer, &mut self.waker, counters);
        }
        link.transfers.listed = !link.transfers.is_idle();
        if link.transfers.listed {
            rma.active.push_back(peer);
        }
        if announce {
            self.announce(peer);
        }
    }

    /// Takes the next record of the current ring, which is valid, as a piece of our gets, and says
    /// whether it was one.
    pub(crate) fn unstage(&mut self, header: Header) -> bool {
        let Some(source) = &mut self.inbox.current else { return false };
        let position = source.reader.take(header);
        let payload = source.reader.segment().payload(position);
        // SAFETY: the length is valid, and the writer leaves the bytes alone until their release.
        let record = unsafe { std::slice::from_raw_parts(payload, header.len()) };
        if let Some(link) = self.links.get_mut(source.peer)
            && let Some((head, piece)) = record.split_at_checked(PIECE_HEAD)
            && link.transfers.gets.unstage(bytemuck::pod_read_unaligned(&head[..8]), piece)
        {
            self.counters.bytes_unstaged += piece.len() as u64;
            return true;
        }
        false
    }

    /// Whether polling would get anything done. If not, whoever changes that wakes us.
    pub(crate) fn has_transfer_work(&mut self) -> bool {
        let has_work = |&peer: &Peer| {
            let (Some(link), Some(writer)) = (self.links.get(peer), self.writers.get_mut(peer))
            else {
                return false;
            };
            let (board, gets) = (link.ours.board(), &link.transfers.gets);
            let getting =
                board.has_work() || gets.has_unread_fronts() || gets.is_due(gets.copied(board));
            let putting = !link.transfers.puts.is_empty() && link.theirs.is_some();
            getting || putting || can_help(link, writer)
        };
        !self.rma.completions.is_empty() || self.rma.active.iter().any(has_work)
    }

    /// Fails the transfers of a peer that will never write to us again, and leaves nothing of
    /// them for the next endpoint with its number.
    pub(crate) fn abandon_transfers(&mut self, peer: Peer, link: &mut Link) {
        self.rma.exposures.orphan(peer);
        self.rma.active.retain(|&other| other != peer);
        let puts = link.transfers.puts.drain(..).map(|put| put.token);
        for token in link.transfers.gets.abandon().chain(puts) {
            self.rma.complete(token, Err(Reason::Gone), &mut self.counters);
        }
    }
}

impl Provider {
    /// Reads a share if one is left, says so, and completes the gets that are whole.
    fn get(&mut self, link: &mut Link, counters: &mut Counters) -> Result<bool, Corrupt> {
        let (board, transfers) = (link.ours.board(), &mut link.transfers);
        let share = transfers.gets.claim(board);
        if let (Some(share), Some(pid)) = (&share, transfers.pid) {
            counters.bytes_read += transfers.gets.read(pid, share, &mut self.scratch);
        }
        let copied = transfers.gets.copied(board);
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
