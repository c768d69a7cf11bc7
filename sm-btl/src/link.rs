//! The state of one connection, and how a connection ends.

use std::os::fd::OwnedFd;

use btl::{Error, ErrorKind, Peer};

use crate::counters::Counters;
use crate::doorbell::Doorbell;
use crate::endpoint::{Notice, SmBtl};
use crate::ring::Ending;
use crate::rma::Transfers;
use crate::segment::Segment;
use crate::switchboard::{self, Line};

/// A connection from the moment that it has a socket until the peer can no longer write to us.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) phase: Phase,
    /// Carries our hello and our knocks. The peer keeps it open while it may write to us.
    pub(crate) socket: OwnedFd,
    /// Carries the peer's, if both sides dialled at once.
    pub(crate) crossed: Option<OwnedFd>,
    /// Shows the peer's death even if a child that it forked still holds the sockets.
    pub(crate) pidfd: Option<OwnedFd>,
    pub(crate) ours: Segment,
    /// What came with the peer's hello. We can send before that arrives.
    pub(crate) theirs: Option<Theirs>,
    /// The peer has died, or will not write to our memory again.
    pub(crate) gone: bool,
    /// The length of the last message that found the ring full.
    pub(crate) refused: Option<usize>,
    pub(crate) transfers: Transfers,
}

#[derive(Debug)]
pub(crate) struct Theirs {
    pub(crate) segment: Segment,
    pub(crate) doorbell: Doorbell,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Up,
    /// The peer has hung up, and its last messages are being delivered.
    Draining,
    /// Over for the user, but the peer is in the middle of a write to our memory.
    Cut,
}

impl Link {
    /// Wakes the peer whether or not it sleeps.
    pub(crate) fn knock(&self, counters: &mut Counters) {
        counters.wakeups += 1;
        switchboard::knock(&self.socket);
    }

    /// Wakes the peer if it could be sleeping through what we have just stored.
    pub(crate) fn nudge(&self, counters: &mut Counters) {
        if self.theirs.as_ref().is_none_or(|theirs| theirs.doorbell.is_asleep()) {
            self.knock(counters);
        }
    }
}

/// An error that names `peer`.
pub(crate) fn blame(peer: Peer, kind: ErrorKind, what: impl std::fmt::Display) -> Error {
    Error::new(kind, format!("shared memory with {peer}: {what}"))
}

impl SmBtl {
    /// Deals with whatever made one of a peer's descriptors readable.
    pub(crate) fn hear(&mut self, peer: Peer, line: Line) {
        let Some(link) = self.links.get(peer) else { return };
        if link.theirs.is_none() && link.phase == Phase::Up {
            // The peer's hello comes before its knocks, and its messages before its end.
            let silent = self.await_hello(peer);
            if silent && !matches!(line, Line::Process(_)) {
                return;
            }
        }
        let Some(link) = self.links.get_mut(peer) else { return };
        let (fd, alive) = match (line, &link.crossed, &link.pidfd) {
            (Line::Own(_), ..) => (&link.socket, switchboard::drain(&link.socket)),
            (Line::Crossed(_), Some(crossed), _) => (crossed, switchboard::drain(crossed)),
            (Line::Process(_), _, Some(pidfd)) => (pidfd, false),
            _ => return,
        };
        if alive {
            return self.inbox.look_at(peer);
        }
        self.switchboard.unwatch(fd);
        link.gone |= !matches!(line, Line::Crossed(_));
        self.start_draining(peer);
    }

    pub(crate) fn start_draining(&mut self, peer: Peer) {
        if self.links.get(peer).is_some_and(|link| link.theirs.is_none()) {
            // It may have dialled us and sent messages before it went.
            self.admit_callers();
        }
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.phase == Phase::Up) {
            link.phase = Phase::Draining;
            self.writers.remove(peer);
            self.inbox.look_at(peer);
            self.ending.push(peer);
        }
    }

    /// Ends the connection at once, with an error for the user.
    #[cold]
    pub(crate) fn fail(&mut self, peer: Peer, error: Error) {
        self.counters.failed_peers += 1;
        self.notify(Notice::Failed(peer, error));
        self.cut(peer);
    }

    /// Ends the connection at once, and for good.
    pub(crate) fn cut(&mut self, peer: Peer) {
        self.over.insert(peer);
        self.attempts.retain(|attempt| attempt.peer != peer);
        self.writers.remove(peer);
        self.inbox.remove(peer);
        let Some(link) = self.links.get_mut(peer) else { return };
        if link.phase == Phase::Up {
            self.ending.push(peer);
        }
        link.phase = Phase::Cut;
        // The peer must hear of this even if the link outlives our last poll.
        switchboard::stop_sending(&link.socket);
        self.try_to_free(peer);
    }

    /// Hangs up on a link that is cut, unless that would hide the death of a writer.
    fn try_to_free(&mut self, peer: Peer) {
        let is_safe = |link: &Link| link.ours.board().door.shut() || link.gone;
        if self.links.get(peer).is_some_and(is_safe)
            && let Some(mut link) = self.links.remove(peer)
        {
            self.abandon_transfers(&mut link);
            link.crossed.iter().chain([&link.socket]).for_each(|fd| self.switchboard.hang_up(fd));
            link.pidfd.iter().for_each(|fd| self.switchboard.unwatch(fd));
            self.ending.retain(|&other| other != peer);
        }
    }

    /// Takes each ending link as far as it can go now.
    pub(crate) fn settle_endings(&mut self) {
        // Backwards, because a link that is freed leaves the list.
        for index in (0..self.ending.len()).rev() {
            let peer = self.ending[index];
            if self.links.get(peer).is_some_and(|link| link.phase == Phase::Cut) {
                self.try_to_free(peer);
                continue;
            }
            let (kind, what) = match self.inbox.reader(peer).map(|reader| reader.ending()) {
                Some(None) => continue,
                Some(Some(Ending::Finished)) => {
                    self.notify(Notice::Closed(peer));
                    self.cut(peer);
                    continue;
                }
                Some(Some(Ending::Corrupt)) => (ErrorKind::Protocol, "its ring is corrupt"),
                Some(Some(Ending::Abrupt)) => (ErrorKind::Lost, "it died or cut the connection"),
                None => (ErrorKind::Lost, "it died or refused the connection"),
            };
            self.fail(peer, blame(peer, kind, what));
        }
    }
}
