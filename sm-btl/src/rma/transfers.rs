//! The state of transfers with one peer.

use std::collections::VecDeque;
use std::fmt;
use std::num::NonZeroU64;

use btl::Token;
use rustix::process::Pid;

use super::Reason;
use super::exposures::Key;
use super::gets::Gets;
use super::remote::Identification;
use super::strategy::Patience;
use crate::hello::Hello;

#[derive(Debug)]
pub(crate) struct Transfers {
    /// The peer's number in our PID namespace, as the kernel gave it.
    pub(super) pid: Option<Pid>,
    /// The word that is in all of the peer's keys, once its hello has come.
    pub(super) owner: Option<NonZeroU64>,
    /// Present if we may help with the peer's gets by writing to its memory.
    pub(super) identification: Option<Identification>,
    /// Why we cannot access the peer's memory, and why it cannot access ours.
    pub(super) we_cannot: Option<Reason>,
    pub(super) it_cannot: Option<Reason>,
    pub(super) gets: Gets,
    pub(super) puts: VecDeque<Put>,
    /// The regions that the peer may get.
    pub(super) offered: usize,
    pub(super) patience_for_room: Patience,
    /// Whether the peer is in the provider's `active` list.
    pub(super) listed: bool,
}

/// What is left of a put.
#[derive(Debug)]
pub(super) struct Put {
    pub(super) key: Key,
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) len: u64,
    pub(super) token: Token,
}

impl Transfers {
    pub(crate) fn new(pid: Option<Pid>, on_mesh: bool) -> Self {
        Self {
            pid,
            owner: None,
            identification: None,
            we_cannot: pid.is_none().then_some(Reason::Namespace),
            it_cannot: None,
            gets: Gets::new(on_mesh),
            puts: VecDeque::new(),
            offered: 0,
            patience_for_room: Patience::default(),
            listed: false,
        }
    }

    pub(crate) fn meet(&mut self, hello: &Hello) {
        self.owner = NonZeroU64::new(hello.beacon.value);
        if hello.cross_memory == 0 {
            (self.we_cannot, self.it_cannot) = (Some(Reason::Off), Some(Reason::Off));
        } else if self.pid.is_some() {
            self.identification = Some(Identification::new(hello.beacon));
        }
    }

    pub(super) fn learn(&mut self, outcome: Result<(), Reason>) {
        if outcome == Err(Reason::Denied) {
            self.we_cannot = outcome.err();
        }
    }

    pub(super) fn is_idle(&self) -> bool {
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
