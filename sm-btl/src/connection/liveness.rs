//! Learning that a peer has died, with a bounded number of descriptors.
//!
//! A peer that ends a connection says so in shared memory. One that is killed, or runs another
//! program, says nothing. For a few peers the endpoint holds descriptors that report this at once.
//! It probes the others in turn, at a fixed rate.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Duration;

use btl::Peer;
use rustix::io::Errno;

use super::process::{self, ProcessId};
use crate::control::sockets::{self, SocketSource};
use crate::endpoint::SmBtl;

/// How many peers at a time get a socket and a pidfd.
const WATCHED: usize = 8;

/// Peers are probed at an average of one in each `PER_PROBE`, in batches at least `PER_BATCH`
/// apart. A probe takes a few microseconds.
const PER_PROBE: Duration = Duration::from_millis(2);
const PER_BATCH: Duration = Duration::from_millis(20);

/// The most probes in a batch, however long ago the last one was.
const BATCH: usize = 256;

/// How long an endpoint may sleep while it has peers to probe.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(crate) struct Liveness {
    /// How many connections are [watched](Monitor::is_watched).
    watched: usize,
    /// The peers that have no watched socket, and so are probed.
    pub(crate) probed: BTreeSet<Peer>,
    /// The peer number at which the next batch of probes starts, and the time of the last batch.
    next: u32,
    last: Duration,
}

/// What this endpoint holds in order to detect one peer's death.
#[derive(Debug, Default)]
pub(crate) struct Monitor {
    /// Whether this is one of the [`WATCHED`].
    is_watched: bool,
    /// Hangs up when the peer's descriptors close, but also if the peer chooses not to keep its end.
    socket: Option<OwnedFd>,
    /// Either of these shows a death even if a child that the peer forked still holds its sockets.
    pidfd: Option<OwnedFd>,
    process: Option<ProcessId>,
}

impl SmBtl {
    /// Starts to monitor a new connection, given the socket through which our hello was sent.
    pub(crate) fn start_monitoring(&mut self, peer: Peer, socket: OwnedFd) {
        let Some(connection) = self.connections.get_mut(peer) else { return };
        let monitor = &mut connection.monitor;
        monitor.is_watched =
            self.sockets.restore_spares().is_ok() && self.liveness.watched < WATCHED;
        self.liveness.watched += usize::from(monitor.is_watched);
        self.liveness.probed.insert(peer);
        match process::pidfd(&socket) {
            Ok(pidfd) => {
                let pid = process::pid(&socket).filter(|_| !monitor.is_watched);
                monitor.process = pid.and_then(|pid| ProcessId::new(pid, &pidfd));
                // Only a pidfd can name a process in a PID namespace that we cannot see into.
                if monitor.process.is_none() {
                    let is_added = self.sockets.watch(&pidfd, SocketSource::Process(peer)).is_ok();
                    monitor.pidfd = is_added.then_some(pidfd);
                }
            }
            Err(Errno::SRCH) => return self.note_gone(peer),
            Err(_) => {}
        }
        self.counters.unwatched_peers +=
            u64::from(monitor.pidfd.is_none() && monitor.process.is_none());
        self.keep_socket(peer, socket);
    }

    /// Watches `socket` in place of any earlier one, if `peer` is one of the [`WATCHED`].
    pub(crate) fn keep_socket(&mut self, peer: Peer, socket: OwnedFd) {
        self.close_socket(peer);
        if let Some(connection) =
            self.connections.get_mut(peer).filter(|connection| connection.monitor.is_watched)
            && self.sockets.watch(&socket, SocketSource::Socket(peer)).is_ok()
        {
            connection.monitor.socket = Some(socket);
            self.liveness.probed.remove(&peer);
        }
    }

    fn close_socket(&mut self, peer: Peer) {
        if let Some(socket) =
            self.connections.get_mut(peer).and_then(|connection| connection.monitor.socket.take())
        {
            self.sockets.unwatch(&socket);
            self.liveness.probed.insert(peer);
        }
    }

    /// Closes the descriptors of a connection whose peer is gone, or that is about to be freed.
    pub(crate) fn stop_monitoring(&mut self, peer: Peer) {
        let Some(connection) = self.connections.get_mut(peer) else { return };
        let Monitor { is_watched, socket, pidfd, .. } = std::mem::take(&mut connection.monitor);
        socket.iter().chain(&pidfd).for_each(|fd| self.sockets.unwatch(fd));
        self.liveness.watched -= usize::from(is_watched);
        self.liveness.probed.remove(&peer);
    }

    /// Handles an epoll event on the socket of `peer`. The socket may have been replaced since the
    /// event.
    pub(crate) fn check_socket(&mut self, peer: Peer) {
        let socket =
            self.connections.get(peer).and_then(|connection| connection.monitor.socket.as_ref());
        if socket.is_some_and(|socket| !sockets::is_open(socket)) {
            self.close_socket(peer);
            self.probe(peer);
        }
    }

    /// Probes as many peers as the time since the last batch allows.
    pub(crate) fn probe_peers(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(self.liveness.last);
        if elapsed < PER_BATCH {
            return;
        }
        self.liveness.last = now;
        let due = elapsed.div_duration_f32(PER_PROBE) as usize;
        for _ in 0..due.min(BATCH).min(self.liveness.probed.len()) {
            let Liveness { probed, next, .. } = &mut self.liveness;
            let Some(&peer) = probed.range(Peer(*next)..).next().or(probed.first()) else { return };
            *next = peer.0 + 1;
            self.probe(peer);
        }
    }

    fn probe(&mut self, peer: Peer) {
        let Some(connection) = self.connections.get(peer) else { return };
        self.counters.probes += 1;
        let has_ended = || connection.monitor.process.and_then(ProcessId::has_ended) == Some(true);
        if connection.has_hung_up() || self.waker.is_closed(connection.instance) || has_ended() {
            self.note_gone(peer);
        }
    }
}
