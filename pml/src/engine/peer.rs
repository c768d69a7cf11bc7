//! What the engine knows about each rank that it has dealt with.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use btl::{Limits, PeerMap};

use super::op::Id;
use super::outbox::Out;
use super::receive::Inflow;
use super::route::{Candidate, Search};
use super::transports::LinkId;
use crate::{Error, Rank};

pub(super) struct Peer {
    /// Messages shorter than this may go straight to `primary`. Zero while anything is queued.
    pub(super) direct: usize,
    /// The link that carries everything but bulk data, which keeps match headers in order.
    pub(super) primary: LinkId,
    /// What is left of our allowance at the peer.
    pub(super) credit: usize,
    /// That allowance whole, once its address has been read.
    pub(super) full_credit: Option<usize>,
    /// Whether a receive can wait for this peer, knowing that its death would be noticed.
    pub(super) watched: bool,

    /// The peer's allowance here; how much of it waiting payload uses; and how much is free
    /// again without the peer having been told.
    pub(super) allowance: usize,
    pub(super) held: usize,
    pub(super) owed: usize,
    /// How much more of its payload waits here, on loan from the pool.
    pub(super) borrowed: usize,
    /// The message that is arriving in pieces, unasked.
    pub(super) inflow: Option<Inflow>,

    pub(super) route: Route,
    /// The limits of `primary`, with the settings applied.
    pub(super) limits: Limits,
    pub(super) links: Vec<Link>,
    /// Connections not yet tried, the best first.
    pub(super) candidates: VecDeque<Candidate>,
    /// Match headers and replies, in the order in which they must leave.
    pub(super) queue: VecDeque<Out>,
    /// Sends whose pieces have been asked for.
    pub(super) streams: VecDeque<Id>,
    pub(super) in_backlog: bool,
    /// The last send above `limits.bulk_eager`, and how many such before it each still had
    /// a request when the next began.
    pub(super) last_bulk: Id,
    pub(super) bulk_run: u8,
    /// Whether the user has sent it anything.
    pub(super) sent_to: bool,
    pub(super) flushes_sent: u64,
    pub(super) flushes_answered: u64,

    /// Why the peer is about to be declared gone.
    pub(super) ending: Option<Error>,
    pub(super) said_goodbye: bool,
    /// Whether it has said that it starts no further message.
    pub(super) leaving: bool,
    /// The connections to it that have ended.
    pub(super) ended: Vec<LinkId>,
    /// Whether this rank has cut it off on purpose.
    pub(super) banned: bool,
    /// Whether a receive from any source has told the user of its failure.
    pub(super) failure_heard: bool,
}

#[derive(Debug)]
pub(super) enum Route {
    Unknown,
    /// `primary` is connecting.
    Trying(Box<Search>),
    /// Unknown again, after a search that failed for a reason that may pass. No operation was
    /// there to be told, so the next one that would wait for the peer is.
    Thwarted(Error),
    Up,
    Gone(Error),
}

impl Route {
    #[inline]
    pub(super) fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown | Self::Thwarted(_))
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Link {
    pub(super) id: LinkId,
    /// `None` until it is connected.
    pub(super) limits: Option<Limits>,
    /// Bulk bytes sent, divided by the speed. The link furthest behind gets the next piece.
    pub(super) load: f64,
}

impl Peer {
    fn new(allowance: usize) -> Self {
        Self {
            direct: 0,
            primary: LinkId::LOOPBACK,
            credit: 0,
            full_credit: None,
            watched: false,
            allowance,
            held: 0,
            owed: 0,
            borrowed: 0,
            inflow: None,
            route: Route::Unknown,
            limits: Limits::new(Limits::MIN_MESSAGE),
            links: Vec::new(),
            candidates: VecDeque::new(),
            queue: VecDeque::new(),
            streams: VecDeque::new(),
            in_backlog: false,
            last_bulk: Id::default(),
            bulk_run: 0,
            sent_to: false,
            flushes_sent: 0,
            flushes_answered: 0,
            ending: None,
            said_goodbye: false,
            leaving: false,
            ended: Vec::new(),
            banned: false,
            failure_heard: false,
        }
    }

    /// Forgets all but what outlasts a restart of the peer.
    pub(super) fn start_over(&mut self) {
        let Self { allowance, full_credit, borrowed, in_backlog, flushes_sent, .. } = *self;
        *self = Self {
            credit: full_credit.unwrap_or(0),
            full_credit,
            borrowed,
            in_backlog,
            flushes_sent,
            flushes_answered: flushes_sent,
            ..Self::new(allowance)
        };
    }

    /// The length of the pieces of the message at the front of the queue.
    pub(super) fn fragment(&self) -> usize {
        let Limits { fragment, bulk_fragment, .. } = self.limits;
        if self.queue.len() > 1 { bulk_fragment.max(fragment) } else { fragment }
    }

    pub(super) fn links_up(&self) -> impl Iterator<Item = (LinkId, Limits)> {
        self.links.iter().filter_map(|link| Some((link.id, link.limits?)))
    }

    pub(super) fn gone(&self) -> Option<&Error> {
        if let Route::Gone(error) = &self.route { Some(error) } else { None }
    }
}

pub(super) struct Peers {
    map: PeerMap<Peer>,
    pub(super) me: Rank,
    pub(super) size: u32,
    allowance: usize,
    /// How many are gone or leaving.
    pub(super) gone: u32,
    /// The last rank that was contacted only for the sake of receives from any source.
    pub(super) sought: Rank,
}

impl Peers {
    pub(super) fn new(me: Rank, size: u32, allowance: usize) -> Self {
        Self { map: PeerMap::default(), me, size, allowance, gone: 0, sought: me }
    }

    /// The rank that owns a transport's endpoint.
    #[inline]
    pub(super) fn rank_of(&self, btl::Peer(endpoint): btl::Peer) -> Rank {
        Rank(if endpoint < self.size { endpoint } else { endpoint % self.size })
    }

    pub(super) fn check(&self, rank: Rank) -> Result<(), Error> {
        if rank.0 < self.size { Ok(()) } else { Err(Error::InvalidRank { rank, size: self.size }) }
    }

    #[inline]
    pub(super) fn get(&self, rank: Rank) -> Option<&Peer> {
        self.map.get(btl::Peer(rank.0))
    }

    #[inline]
    pub(super) fn get_mut(&mut self, rank: Rank) -> Option<&mut Peer> {
        self.map.get_mut(btl::Peer(rank.0))
    }

    /// The peer, met now if need be. The rank is valid.
    pub(super) fn meet(&mut self, rank: Rank) -> &mut Peer {
        // A send to oneself must never wait for a receive, which could only come afterwards.
        let allowance = if rank == self.me { usize::MAX } else { self.allowance };
        self.map.get_or_insert_with(btl::Peer(rank.0), || Peer::new(allowance))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Rank, &Peer)> {
        self.map.iter().map(|(number, peer)| (Rank(number.0), peer))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.map.iter_mut().map(|(_, peer)| peer)
    }
}

impl Index<Rank> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, rank: Rank) -> &Peer {
        self.get(rank).expect("a peer is met before it is used")
    }
}

impl IndexMut<Rank> for Peers {
    #[inline]
    fn index_mut(&mut self, rank: Rank) -> &mut Peer {
        self.get_mut(rank).expect("a peer is met before it is used")
    }
}
