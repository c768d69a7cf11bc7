//! Finding a way to a peer, the first time that one is needed.

use std::cmp::Reverse;
use std::fmt::{self, Write};

use btl::{ErrorKind, Limits};

use super::Engine;
use super::loopback::Loopback;
use super::peer::{Link, Route};
use super::transports::LinkId;
use super::wire::PIECE_HEAD;
use crate::card::Card;
use crate::compose::why_off;
use crate::{Error, Rank, Result};

/// Where peers' addresses come from.
pub(crate) enum Directory {
    Launcher(Box<pmi::Client>),
    Lookup(Box<dyn FnMut(Rank) -> std::io::Result<Vec<u8>> + Send>),
    /// The job has one rank, or the worker has left it.
    None,
}

impl Directory {
    /// The key under which each rank publishes its address.
    pub(crate) const KEY: &str = "tagwire";

    fn fetch(&mut self, rank: Rank) -> Result<Vec<u8>, String> {
        let address = match self {
            Self::Launcher(client) => client.get(rank.0, Self::KEY).map_err(|e| e.to_string()),
            Self::Lookup(lookup) => lookup(rank).map_err(|error| error.to_string()),
            Self::None => Err("there is no directory".into()),
        };
        address.map_err(|why| format!("its address is not to be had: {why}"))
    }
}

/// A connection that could be tried.
pub(super) struct Candidate {
    link: LinkId,
    address: Vec<u8>,
}

/// How the search for a route has gone so far.
#[derive(Default)]
pub(super) struct Search {
    /// What has failed, in words.
    attempts: String,
    /// Whether the directory had no answer.
    unlisted: bool,
    /// The candidate that is connecting.
    current: Option<Candidate>,
    /// Candidates that this process lacked the resources to try.
    pub(super) postponed: Vec<Candidate>,
}

impl Search {
    /// Whether its failure says nothing about the peer, so that a later search may succeed.
    pub(super) fn is_inconclusive(&self) -> bool {
        self.unlisted || !self.postponed.is_empty()
    }

    fn note(&mut self, what: impl fmt::Display) {
        let separator = if self.attempts.is_empty() { "" } else { "; " };
        let _ = write!(self.attempts, "{separator}{what}");
    }
}

// Without the addresses, which hold secrets.
impl fmt::Debug for Search {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.attempts.fmt(f)
    }
}

impl Engine {
    /// Starts looking for a route to a peer, unless that has been done.
    #[inline]
    pub(super) fn contact(&mut self, rank: Rank) {
        if self.state.peers.meet(rank).route.is_unknown() {
            self.first_contact(rank);
        }
    }

    #[cold]
    fn first_contact(&mut self, rank: Rank) {
        let me = self.state.peers.me;
        let peer = &mut self.state.peers[rank];
        peer.route = Route::Trying(Box::default());
        peer.watched = self.state.phase.is_open() && !peer.leaving;
        if rank == me {
            peer.credit = usize::MAX;
            let limits = Some(Loopback::limits());
            peer.links.push(Link { id: LinkId::LOOPBACK, limits, load: 0.0 });
            return self.choose(rank, LinkId::LOOPBACK, Loopback::limits());
        }
        // Otherwise an earlier search has left some to try again.
        if peer.candidates.is_empty() {
            self.look_up(rank);
        }
        self.try_next(rank);
    }

    fn look_up(&mut self, rank: Rank) {
        let address = self.directory.fetch(rank);
        let unlisted = address.is_err();
        match address.and_then(|bytes| Card::decode(&bytes, rank, self.state.peers.size)) {
            Ok(card) => {
                let peer = &mut self.state.peers[rank];
                (peer.credit, peer.full_credit) = (card.allowance, Some(card.allowance));
                self.state.peers[rank].candidates = self.candidates(rank, &card).into();
            }
            Err(why) => {
                self.state.peers[rank].full_credit = (!unlisted).then_some(0);
                let Some(search) = self.search(rank) else { return };
                search.unlisted = unlisted;
                search.note(why);
            }
        }
    }

    fn search(&mut self, rank: Rank) -> Option<&mut Search> {
        if let Route::Trying(search) = &mut self.state.peers[rank].route {
            Some(search)
        } else {
            None
        }
    }

    /// Every pairing of our endpoints with the peer's that might work, the best first.
    fn candidates(&self, rank: Rank, card: &Card) -> Vec<Candidate> {
        let (slots, peer) = (&self.transports.slots, &self.state.peers[rank]);
        let mut rated = Vec::new();
        for (index, slot) in slots.iter().enumerate() {
            let preference = slots.iter().position(|other| other.family == slot.family);
            for endpoint in card.endpoints.iter().filter(|endpoint| endpoint.family == slot.family)
            {
                let Some(affinity) = slot.transport.get().affinity(&endpoint.address) else {
                    continue;
                };
                let link = LinkId { slot: index as u32, peer: endpoint.peer };
                let is_up = peer.links_up().any(|(up, _)| up == link);
                let candidate = Candidate { link, address: endpoint.address.clone() };
                rated.push(((preference, !is_up, Reverse(affinity)), candidate));
            }
        }
        rated.sort_by_key(|&(rating, _)| rating);
        rated.into_iter().map(|(_, candidate)| candidate).collect()
    }

    fn try_next(&mut self, rank: Rank) {
        while let Some(candidate) = self.state.peers[rank].candidates.pop_front() {
            let (peer, link) = (&mut self.state.peers[rank], candidate.link);
            let known = peer.links_up().find(|&(up, _)| up == link);
            if let Some((_, limits)) = known {
                return self.choose(rank, link, limits);
            }
            peer.primary = link;
            if self.connect(rank, candidate) {
                return;
            }
        }
        let Route::Trying(search) = &mut self.state.peers[rank].route else { return };
        if !search.unlisted {
            why_off(&self.components).for_each(|why| search.note(why));
        }
        if search.attempts.is_empty() {
            search.note("no transport has a path");
        }
        let attempts = search.attempts.clone();
        self.state.end_soon(rank, Error::Unreachable { rank, attempts });
    }

    fn connect(&mut self, rank: Rank, candidate: Candidate) -> bool {
        let link = candidate.link;
        let transport = self.transports.btl(link).expect("candidates are real transports");
        tracing::debug!(rank = rank.0, device = transport.device(), "connect");
        let started = transport.connect(link.peer, &candidate.address);
        if let Some(search) = self.search(rank) {
            search.current = Some(candidate);
        }
        if let Err(error) = started {
            self.note_failure(rank, link, &error);
            return false;
        }
        self.state.peers[rank].links.push(Link { id: link, limits: None, load: 0.0 });
        self.transports.count_link(link, 1);
        true
    }

    fn note_failure(&mut self, rank: Rank, link: LinkId, error: &btl::Error) {
        let device =
            self.transports.btl(link).map(|transport| transport.device()).unwrap_or_default();
        tracing::debug!(rank = rank.0, device, %error, "no path");
        self.state.counters.unreachable_paths += 1;
        if let Some(search) = self.search(rank) {
            search.note(format_args!("{device}: {error}"));
            let failed = search.current.take_if(|current| current.link == link);
            search.postponed.extend(failed.filter(|_| error.kind() == ErrorKind::Exhausted));
        }
    }

    /// Makes `link` the one for all match headers to `rank`, for good.
    pub(super) fn choose(&mut self, rank: Rank, link: LinkId, mut limits: Limits) {
        let peer = &mut self.state.peers[rank];
        if let Some(size) = self.settings.eager_limit.filter(|_| link != LinkId::LOOPBACK) {
            (limits.eager, limits.bulk_eager) = (size.0, 0);
        }
        (peer.route, peer.primary, peer.limits) = (Route::Up, link, limits);
        let family = self.transports.family(link).filter(|_| self.settings.stripe);
        peer.candidates.retain(|candidate| self.transports.family(candidate.link) == family);
        peer.candidates.shrink_to_fit();
        self.state.add_to_backlog(rank);
    }

    /// Connects each of our other devices to one of the peer's, for bulk data.
    pub(super) fn add_rails(&mut self, rank: Rank) {
        loop {
            let peer = &mut self.state.peers[rank];
            let unused = |Candidate { link: new, .. }: &Candidate| {
                let family = self.transports.family(*new);
                let mut rails =
                    peer.links.iter().filter(|old| self.transports.family(old.id) == family);
                rails.all(|old| old.id.slot != new.slot && old.id.peer != new.peer)
            };
            let at = peer.candidates.iter().position(unused);
            let Some(candidate) = at.and_then(|at| peer.candidates.remove(at)) else { return };
            self.connect(rank, candidate);
        }
    }

    #[cold]
    pub(super) fn link_up(&mut self, id: LinkId, mut limits: Limits) {
        let rank = self.state.peers.rank_of(id.peer);
        tracing::debug!(rank = rank.0, transport = self.transports.name(id), ?limits, "connected");
        let stranger = rank == self.state.peers.me;
        let restarted = !stranger && self.is_restart(rank, id);
        if restarted {
            self.begin_new_life(rank);
        }
        let peer = self.state.peers.meet(rank);
        if stranger || peer.gone().is_some() {
            peer.ended.push(id);
            return self.transports.btl(id).into_iter().for_each(|btl| btl.disconnect(id.peer));
        }
        let longest = limits.max_message.saturating_sub(PIECE_HEAD).max(1);
        limits.fragment = limits.fragment.clamp(1, longest);
        limits.bulk_fragment = limits.bulk_fragment.min(longest);
        peer.links.iter_mut().for_each(|link| link.load = 0.0);
        match peer.links.iter_mut().find(|link| link.id == id) {
            Some(link) => link.limits = Some(limits),
            None => {
                peer.links.push(Link { id, limits: Some(limits), load: 0.0 });
                self.transports.count_link(id, 1);
            }
        }
        peer.watched = self.state.phase.is_open() && !peer.leaving;
        match peer.route {
            Route::Trying(_) if peer.primary == id => self.choose(rank, id, limits),
            // The directory has given its one answer, which was for the old life.
            Route::Unknown if restarted && peer.full_credit.is_some() => {
                self.choose(rank, id, limits)
            }
            Route::Thwarted(_) => peer.route = Route::Unknown,
            _ => {}
        }
        // Receives from any source now have the connection that they lacked.
        self.state.unreported.retain(|error| !matches!(error, Error::Unreachable { .. }));
        self.state.give_notice(rank);
    }

    #[cold]
    pub(super) fn link_unreachable(&mut self, id: LinkId, error: &btl::Error) {
        let Some(rank) = self.remove_link(id) else { return };
        self.note_failure(rank, id, error);
        let peer = &self.state.peers[rank];
        match peer.route {
            Route::Trying(_) if peer.primary == id => self.try_next(rank),
            Route::Up if peer.ending.is_none() && !peer.said_goodbye => self.add_rails(rank),
            _ => {}
        }
    }

    /// Forgets a link, and returns its peer if it was known.
    pub(super) fn remove_link(&mut self, id: LinkId) -> Option<Rank> {
        let rank = self.state.peers.rank_of(id.peer);
        let links = &mut self.state.peers.get_mut(rank)?.links;
        links.remove(links.iter().position(|link| link.id == id)?);
        self.transports.count_link(id, -1);
        Some(rank)
    }
}
