//! The state of one connection, and how a connection ends.

use btl::{Error, ErrorKind, Peer};

use crate::connect::Attempt;
use crate::counters::Counters;
use crate::doorbell::Doorbell;
use crate::endpoint::{Notice, SmBtl};
use crate::life::{Ended, Life};
use crate::liveness::Monitor;
use crate::ring::{Ending, Reader};
use crate::rma::Transfers;
use crate::segment::Segment;
use crate::status::{HangUp, Refusal};
use crate::waker::Waker;

/// A connection with one endpoint, from the first hello until that endpoint can no longer write to us.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) phase: Phase,
    pub(crate) life: Life,
    /// What our hello carried, and so what a reply to it must carry.
    pub(crate) secret: [u8; 16],
    /// Whether the user has called `connect` for this endpoint.
    pub(crate) is_requested: bool,
    /// Until then, `ours` is a placeholder that the peer has not seen.
    pub(crate) has_sent_hello: bool,
    pub(crate) monitor: Monitor,
    pub(crate) ours: Segment,
    /// What came with the peer's hello. We can send before that arrives.
    pub(crate) theirs: Option<Theirs>,
    /// The peer has died, or will not write to our memory again.
    pub(crate) gone: bool,
    /// The length of the last message that found the ring full.
    pub(crate) refused: Option<u32>,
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
    /// The peer has ended or been superseded, and its last messages are being delivered.
    Draining,
    /// Over for the user, but the peer is in the middle of a write to our memory.
    Cut,
}

impl Link {
    /// Wakes the peer whether or not it sleeps.
    pub(crate) fn wake(&self, waker: &mut Waker, counters: &mut Counters) {
        counters.wakeups += 1;
        waker.wake(self.life);
    }

    /// Wakes the peer if it could be sleeping through what we have just stored.
    pub(crate) fn wake_if_asleep(&self, waker: &mut Waker, counters: &mut Counters) {
        if self.theirs.as_ref().is_none_or(|theirs| theirs.doorbell.is_asleep()) {
            self.wake(waker, counters);
        }
    }

    /// Whether the peer has ended the connection, or refused it.
    pub(crate) fn has_hung_up(&self) -> bool {
        match &self.theirs {
            Some(theirs) => theirs.segment.status().has_hung_up(),
            None => self.ours.status().refusal().is_some(),
        }
    }

    fn is_rejected(&self) -> bool {
        match &self.theirs {
            Some(theirs) => theirs.segment.status().is_superseded(),
            None => self.ours.status().refusal() == Some(Refusal::Rejected),
        }
    }
}

/// An error that names `peer`.
pub(crate) fn blame(peer: Peer, kind: ErrorKind, what: impl std::fmt::Display) -> Error {
    Error::new(kind, format!("shared memory with {peer}: {what}"))
}

impl SmBtl {
    /// Looks for news that `peer` may have left without ringing the doorbell.
    pub(crate) fn check_status(&mut self, peer: Peer) {
        let Some(link) = self.links.get(peer) else { return };
        // This comes first, so that what follows sees all that the peer did without the doorbell.
        if link.theirs.as_ref().is_some_and(|theirs| theirs.segment.status().has_doorbell()) {
            self.handshaking.remove(&peer);
        }
        if link.has_hung_up() {
            self.note_gone(peer);
        } else {
            self.inbox.look_at(peer);
        }
    }

    /// Notes that `peer` has died or hung up.
    pub(crate) fn note_gone(&mut self, peer: Peer) {
        let Some(link) = self.links.get_mut(peer) else { return };
        link.gone = true;
        self.stop_monitoring(peer);
        self.start_draining(peer);
    }

    /// Ends the connection with `peer`, dead or alive, because a newer endpoint has its number.
    pub(crate) fn supersede(&mut self, peer: Peer) {
        if self.links.get(peer).is_some_and(|link| link.phase == Phase::Up) {
            self.start_draining(peer);
            self.hang_up(peer, HangUp::Superseded);
        }
    }

    fn start_draining(&mut self, peer: Peer) {
        if self.links.get(peer).is_some_and(|link| link.theirs.is_none()) {
            // Its hello, and so its messages, may be waiting at the listener.
            self.accept_callers();
        }
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.phase == Phase::Up) {
            link.phase = Phase::Draining;
            let end = |reader: &Reader| reader.position() + reader.segment().capacity() as u64;
            let limit = self.inbox.reader(peer).map_or(u64::MAX, end);
            self.writers.remove(peer);
            self.owed_replies.retain(|reply| reply.peer != peer);
            self.ending.push((peer, limit));
        }
        self.inbox.look_at(peer);
    }

    /// Tells `peer` that we have ended the connection.
    fn hang_up(&mut self, peer: Peer, why: HangUp) {
        let Some(link) = self.links.get(peer).filter(|link| link.ours.status().hang_up(why)) else {
            return;
        };
        if !link.has_sent_hello {
            // Even a caller that counts as gone may be alive, but beyond our reach.
            let refusal = self.closed.unwrap_or(Refusal::Rejected);
            link.theirs.iter().for_each(|theirs| theirs.segment.status().refuse(refusal));
            link.wake(&mut self.waker, &mut self.counters);
        } else if !link.gone {
            link.theirs.iter().for_each(|theirs| theirs.doorbell.note_hang_up(self.identity.me));
            link.wake_if_asleep(&mut self.waker, &mut self.counters);
        }
    }

    /// Before a close: fails the connections whose peers have turned this endpoint down, and
    /// discards every other notice. The close would otherwise hide that messages were lost.
    pub(crate) fn report_rejections(&mut self) {
        // A peer that refused our hello may have left its own, and have ended that in good order.
        self.accept_callers();
        let is_rejected =
            |(_, link): &(Peer, &Link)| link.phase != Phase::Cut && link.is_rejected();
        let peers: Vec<Peer> =
            self.links.iter().filter(is_rejected).map(|(peer, _)| peer).collect();
        self.notices.retain(|notice| peers.contains(&notice.peer()));
        for peer in peers {
            let why = "it refused the connection, or gave our number to a new endpoint";
            self.fail(peer, blame(peer, ErrorKind::Lost, why));
        }
    }

    /// Ends the connection at once, with an error for the user.
    #[cold]
    pub(crate) fn fail(&mut self, peer: Peer, error: Error) {
        self.counters.failed_peers += 1;
        self.notify(Notice::Failed(peer, error));
        self.cut(peer);
    }

    /// Cuts off the endpoint that the user knows as `peer`, and no later one.
    pub(crate) fn cut_off(&mut self, peer: Peer) {
        // A user that answers one endpoint's end with a disconnect does not mean the next one.
        let is_restart = self.ended.contains_key(&peer);
        let is_announcement = |it: &Notice| matches!(*it, Notice::Connected(to, _) if to == peer);
        if is_restart
            && self.links.get(peer).is_some_and(|link| !link.is_requested)
            && self.notices.iter().any(is_announcement)
        {
            return;
        }
        self.cut(peer);
        let is_first = !self.ended.contains_key(&peer);
        let is_meant = |it: &Attempt| it.peer == peer && (is_first || it.is_requested);
        if let Some(index) = self.attempts.iter().position(is_meant) {
            let attempt = self.attempts.remove(index);
            self.cancel(attempt, Refusal::Rejected);
        } else if is_first && self.identity.admits(peer) {
            self.ended.insert(peer, Ended::unknown());
        }
        self.notices.retain(|notice| notice.peer() != peer);
    }

    /// Ends the connection at once. That endpoint cannot make another.
    pub(crate) fn cut(&mut self, peer: Peer) {
        let Some(link) = self.links.get_mut(peer) else { return };
        self.ended.insert(peer, Ended::Known(link.life));
        self.writers.remove(peer);
        self.inbox.remove(peer);
        self.handshaking.remove(&peer);
        self.owed_replies.retain(|reply| reply.peer != peer);
        if link.phase == Phase::Up {
            self.ending.push((peer, 0));
        }
        link.phase = Phase::Cut;
        self.hang_up(peer, HangUp::Ended);
        self.try_to_free(peer);
    }

    /// Frees a link that is cut, unless its peer is in the middle of a write to our memory.
    fn try_to_free(&mut self, peer: Peer) {
        let is_safe =
            |link: &Link| link.ours.board().door.shut() || link.gone || link.has_hung_up();
        if !self.links.get(peer).is_some_and(is_safe) {
            return;
        }
        self.stop_monitoring(peer);
        if let Some(mut link) = self.links.remove(peer) {
            self.abandon_transfers(peer, &mut link);
        }
        self.ending.retain(|&(other, _)| other != peer);
        self.blocked.retain(|&other| other != peer);
        // Another endpoint may be waiting for the number.
        self.pace.look_soon();
    }

    /// Takes each ending link as far as it can go now.
    pub(crate) fn settle_endings(&mut self) {
        // Backwards, because a link that is freed leaves the list.
        for index in (0..self.ending.len()).rev() {
            let (peer, limit) = self.ending[index];
            let Some(link) = self.links.get(peer) else { continue };
            if link.phase == Phase::Cut {
                self.try_to_free(peer);
                continue;
            }
            let ending = match self.inbox.reader(peer) {
                // A superseded peer that goes on sending must not hold up its successor.
                Some(reader) if reader.position() >= limit => Some(Ending::Abrupt),
                Some(reader) => reader.ending(),
                None if link.ours.status().refusal() == Some(Refusal::Closed) => {
                    Some(Ending::Finished)
                }
                None => Some(Ending::Abrupt),
            };
            let (kind, what) = match ending {
                None => continue,
                Some(Ending::Finished) => {
                    self.notify(Notice::Closed(peer));
                    self.cut(peer);
                    continue;
                }
                Some(Ending::Corrupt) => (ErrorKind::Protocol, "its ring is corrupt"),
                _ if !link.gone => (ErrorKind::Lost, "a new endpoint has taken its number"),
                _ if link.theirs.is_some() && link.is_rejected() => {
                    (ErrorKind::Lost, "it gave our number to a new endpoint")
                }
                _ if link.theirs.is_none() => {
                    (ErrorKind::Lost, "it died or refused the connection")
                }
                _ => (ErrorKind::Lost, "it died or cut the connection"),
            };
            self.fail(peer, blame(peer, kind, what));
        }
    }
}
