//! Copying straight between two processes' memory.

mod board;
mod exposures;
mod gets;
mod help;
mod remote;
mod steps;
mod strategy;
mod valgrind;

use std::collections::VecDeque;
use std::fmt;
use std::task::Poll;

use btl::{
    Access, Completion, Declined, Error, ErrorKind, Exposure, Note, Outcome, Peer, Region, Result,
    Rma, Secret, Token,
};
use rustix::process::Pid;

pub(crate) use self::board::Board;
use self::exposures::{Exposures, Key};
use self::gets::{Gets, Scratch};
pub(crate) use self::remote::Beacon;
use self::remote::Identification;
use self::strategy::Patience;
use crate::config::Config;
use crate::counters::Counters;
use crate::endpoint::SmBtl;
use crate::hello::Hello;
use crate::link::{Link, Phase};
use crate::{ring, sync};

/// The most that one system call copies, which bounds a poll to about 100 microseconds.
const LONGEST_SHARE: u64 = 1 << 20;

/// A staged piece starts with its position in the stream, padded so that its data starts a line.
const PIECE_HEAD: usize = 64 - ring::HEADER;

/// A get of this length outlasts a wake-up, so a sleeping helper is worth its system call.
const WORTH_WAKING: usize = 512 << 10;

/// Why a transfer did not happen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reason {
    Off = 1,
    Denied,
    Namespace,
    Memory,
    Key,
    Fault,
    Gone,
}

impl Reason {
    /// The reasons that hold for every later transfer too. They are told to the peer.
    const LASTING: [Self; 3] = [Self::Off, Self::Denied, Self::Namespace];

    #[cold]
    fn decline(self, counters: &mut Counters) -> Declined {
        *match self {
            Self::Off => &mut counters.declined_off,
            Self::Denied => &mut counters.declined_denied,
            Self::Namespace => &mut counters.declined_namespace,
            Self::Memory => &mut counters.declined_memory,
            Self::Key => &mut counters.declined_key,
            Self::Fault => &mut counters.declined_fault,
            Self::Gone => &mut counters.declined_gone,
        } += 1;
        let note = Note::new(&[self as u8]).filter(|_| Self::LASTING.contains(&self));
        note.as_ref().map(Declined::with_note).unwrap_or_default()
    }
}

/// An endpoint's state for transfers with all its peers.
#[derive(Debug)]
pub(crate) struct Provider {
    /// The peers that have transfers or exposures, in the order of their turns.
    active: VecDeque<Peer>,
    completions: VecDeque<Completion>,
    exposures: Exposures,
    scratch: Scratch,
    beacon: Box<u64>,
    /// Why this side takes no part, if it does not.
    off: Option<Reason>,
    status: Result<()>,
}

impl Provider {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        // The kernel would read -1 as everyone, and 0 as nobody.
        let parse = |pid: u32| {
            let invalid = || Error::new(ErrorKind::Invalid, format!("ptracer {pid} is not a pid"));
            i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(invalid)
        };
        let ptracer = config.ptracer.map(parse).transpose()?;
        let mut provider = Self {
            active: VecDeque::new(),
            completions: VecDeque::new(),
            exposures: Exposures::default(),
            scratch: Scratch::default(),
            beacon: Box::new(u128::from_ne_bytes(Secret::random()?.0) as u64),
            off: None,
            status: Ok(()),
        };
        (provider.off, provider.status) = if !config.cross_memory {
            let why = "cross-memory copies are turned off in the settings";
            (Some(Reason::Off), Err(Error::new(ErrorKind::Unsupported, why)))
        } else if let Err(error) = remote::probe(provider.beacon()) {
            (Some(Reason::Denied), Err(error))
        } else {
            // Yama has exceptions, such as a peer in this same process, so each peer still tries.
            (None, remote::satisfy_yama(ptracer))
        };
        Ok(provider)
    }

    pub(crate) fn beacon(&self) -> Beacon {
        Beacon {
            address: (&raw const *self.beacon).expose_provenance() as u64,
            value: *self.beacon,
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.off.is_none()
    }

    pub(crate) fn status(&self) -> Result<()> {
        self.status.clone()
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    /// Whether a withdrawal is waiting for a peer's write to end.
    pub(crate) fn is_withdrawing(&self) -> bool {
        self.exposures.any_revoked()
    }

    fn activate(&mut self, peer: Peer, transfers: &mut Transfers) {
        if !transfers.listed {
            transfers.listed = true;
            self.active.push_back(peer);
        }
    }

    fn complete(&mut self, token: Token, outcome: Result<(), Reason>, counters: &mut Counters) {
        let result = outcome.map_err(|reason| reason.decline(counters));
        self.completions.push_back(Completion::new(token, result));
    }

    /// The link, if a transfer of `region` could use it.
    fn usable<'a>(
        &self,
        link: Option<&'a mut Link>,
        region: Region<'_>,
    ) -> Result<&'a mut Link, Reason> {
        self.off.map_or(Ok(()), Err)?;
        region.memory.map_or(Ok(()), |_| Err(Reason::Memory))?;
        link.filter(|link| link.phase == Phase::Up).ok_or(Reason::Gone)
    }
}

/// The state of transfers with one peer.
#[derive(Debug)]
pub(crate) struct Transfers {
    /// The peer's number in our PID namespace, as the kernel gave it.
    pid: Option<Pid>,
    /// Present if we may help with the peer's gets by writing to its memory.
    identification: Option<Identification>,
    /// Why we cannot access the peer's memory, and why it cannot access ours.
    we_cannot: Option<Reason>,
    it_cannot: Option<Reason>,
    gets: Gets,
    puts: VecDeque<Put>,
    /// The regions that the peer may get.
    offered: usize,
    patience_for_room: Patience,
    /// Whether the peer is in [`Provider::active`].
    listed: bool,
}

/// What is left of a put.
#[derive(Debug)]
struct Put {
    key: Key,
    from: u64,
    to: u64,
    len: u64,
    token: Token,
}

impl Transfers {
    pub(crate) fn new(pid: Option<Pid>) -> Self {
        Self {
            pid,
            identification: None,
            we_cannot: pid.is_none().then_some(Reason::Namespace),
            it_cannot: None,
            gets: Gets::default(),
            puts: VecDeque::new(),
            offered: 0,
            patience_for_room: Patience::default(),
            listed: false,
        }
    }

    pub(crate) fn meet(&mut self, hello: &Hello) {
        if hello.cross_memory == 0 {
            (self.we_cannot, self.it_cannot) = (Some(Reason::Off), Some(Reason::Off));
        } else if self.pid.is_some() {
            self.identification = Some(Identification::new(hello.beacon));
        }
    }

    fn learn(&mut self, outcome: Result<(), Reason>) {
        if outcome == Err(Reason::Denied) {
            self.we_cannot = outcome.err();
        }
    }

    fn is_idle(&self) -> bool {
        self.gets.len() == 0 && self.puts.is_empty() && self.offered == 0
    }
}

impl fmt::Display for Transfers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (gets, puts) = (self.gets.len(), self.puts.len());
        write!(f, "{gets} gets, {puts} puts, {} regions on offer", self.offered)?;
        let reason = self.we_cannot.or(self.it_cannot);
        reason.map_or(Ok(()), |reason| write!(f, ", no single copy ({reason:?})"))
    }
}

impl SmBtl {
    /// Checks a get or a put, and lists its peer as active.
    fn begin(
        &mut self,
        peer: Peer,
        key: &[u8],
        access: Access,
        offset: u64,
        region: Region<'_>,
    ) -> Result<(&mut Link, Key, &mut Counters), Declined> {
        let me = self.identity.me;
        let checked = self.rma.usable(self.links.get_mut(peer), region).and_then(|link| {
            link.transfers.we_cannot.map_or(Ok(()), Err)?;
            let key: Key = bytemuck::try_pod_read_unaligned(key).map_err(|_| Reason::Key)?;
            let valid = region.len > 0 && key.covers(me, access, offset, region.len as u64);
            valid.then_some((link, key)).ok_or(Reason::Key)
        });
        let (link, key) = checked.map_err(|reason| reason.decline(&mut self.counters))?;
        self.rma.activate(peer, &mut link.transfers);
        Ok((link, key, &mut self.counters))
    }
}

// SAFETY: a peer's provider writes only what a sealed key or a posted get names, and only from
// inside the door. A get completes once the helper has finished its share and its staged pieces are
// in place; a withdrawal, a cut link and `drop` wait until the peer is out of the door or dead.
// This process reads an exposed region only within `poll`, after checking that it is still exposed.
unsafe impl Rma for SmBtl {
    unsafe fn expose(
        &mut self,
        peer: Peer,
        region: Region<'_>,
        access: Access,
    ) -> Result<(Exposure, Note), Declined> {
        let link = (self.rma.usable(self.links.get_mut(peer), region))
            .and_then(|link| link.transfers.it_cannot.map_or(Ok(link), Err))
            .map_err(|reason| reason.decline(&mut self.counters))?;
        let key = self.rma.exposures.insert(*self.rma.beacon, peer, region, access);
        if access == Access::Get {
            link.transfers.offered += 1;
            self.rma.activate(peer, &mut link.transfers);
        }
        let note = Note::new(bytemuck::bytes_of(&key)).expect("a key fits in a note");
        Ok((Exposure(key.exposure), note))
    }

    fn withdraw(&mut self, exposure: Exposure, outcome: Outcome<'_>) -> Poll<()> {
        let Some(key) = self.rma.exposures.revoke(exposure) else { return Poll::Ready(()) };
        if let Some(link) = self.links.get_mut(key.peer()) {
            if key.access() == Access::Get {
                link.transfers.offered -= 1;
            } else if link.ours.board().door.is_inside(key.errand()) && !link.gone {
                return Poll::Pending;
            }
            if let Outcome::Refused(&[told]) = outcome
                && let Some(reason) = Reason::LASTING.into_iter().find(|&r| r as u8 == told)
            {
                link.transfers.it_cannot = Some(reason);
            }
        }
        if key.access() == Access::Put && outcome == Outcome::Released {
            valgrind::mark_defined(key.address, key.len);
        }
        self.rma.exposures.remove(&key);
        Poll::Ready(())
    }

    unsafe fn get(
        &mut self,
        peer: Peer,
        key: &[u8],
        offset: u64,
        into: Region<'_>,
        token: Token,
    ) -> Result<(), Declined> {
        let (link, key, counters) = self.begin(peer, key, Access::Get, offset, into)?;
        let address = into.address.expose_provenance() as u64;
        link.transfers.gets.push(key, offset, address, into.len as u64, token);
        link.transfers.gets.post(link.ours.board());
        if into.len >= WORTH_WAKING {
            link.nudge(counters);
        }
        Ok(())
    }

    unsafe fn put(
        &mut self,
        peer: Peer,
        key: &[u8],
        offset: u64,
        from: Region<'_>,
        token: Token,
    ) -> Result<(), Declined> {
        let (link, key, _) = self.begin(peer, key, Access::Put, offset, from)?;
        let (len, from) = (from.len as u64, from.address.expose_provenance() as u64);
        link.transfers.puts.push_back(Put { key, from, to: key.address + offset, len, token });
        Ok(())
    }

    #[inline]
    fn completed(&mut self) -> Option<Completion> {
        self.rma.completions.pop_front()
    }
}
