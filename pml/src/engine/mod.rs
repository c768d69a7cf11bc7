//! The protocols. One thread at a time runs the engine, and nothing in it blocks.
//!
//! A message goes down through [`send`] and [`outbox`] to a transport, and comes up through
//! [`progress`] and [`receive`]. Long ones take the detour in [`rendezvous`].
//!
//! A transport lends each message in place, and cannot be called until the loan ends. So whatever
//! reads payload is a method of [`State`], which cannot reach the transports, and leaves replies
//! as chores. Methods of [`Engine`] do those before progress returns.

mod budget;
mod buffered;
mod close;
mod counters;
mod data;
mod deferred;
mod failure;
mod finish;
mod flush;
mod inspect;
mod kept;
mod loopback;
mod op;
mod outbox;
mod peer;
mod progress;
mod put_back;
mod receive;
mod rendezvous;
mod restart;
mod retraction;
mod route;
mod send;
mod short;
mod ticket;
mod transfer;
mod transports;
mod wait;
mod watch;
pub(crate) mod wire;

use std::collections::{BTreeSet, LinkedList, VecDeque};
use std::sync::Arc;

use btl::{Classifier, Memory, Staged};
pub(crate) use budget::allowance;
pub(crate) use close::GRACE;
pub(crate) use deferred::{Deferred, Dropped};
pub(crate) use op::{Id, Owner};
pub(crate) use route::Directory;
pub(crate) use send::Awaited;
pub(crate) use ticket::Ticket;

use self::budget::{Pool, StallWarning};
use self::buffered::Attached;
use self::close::Phase;
use self::counters::Counters;
use self::kept::{Kept, Stash};
use self::op::Ops;
use self::peer::Peers;
use self::retraction::OfferIndex;
use self::transports::Transports;
use crate::compose::{Component, Stack};
use crate::matching::{Entry, Posted, Unexpected};
use crate::settings::Settings;
use crate::{Deadline, Error, Rank, Result, debugger};

pub(crate) struct Engine {
    // First, so that it is dropped first: only then is every buffer out of the transports' reach.
    transports: Transports,
    state: State,
    /// Calls of `progress`, which spaces its less urgent work by them.
    rounds: u32,
    /// The transport that last had an event.
    recent: usize,
    /// Whether the transports have been armed since they were all polled.
    armed: bool,
    /// The coarse clock when unused transports were last polled.
    last_glance: rustix::time::Timespec,
    /// The same when a send last made progress for earlier ones.
    last_catch_up: rustix::time::Timespec,
    stall_warning: StallWarning,
    /// Attempts in a row that found nothing to do.
    fruitless: u32,
    next_report: Deadline,
    attached: Option<Attached>,
    directory: Directory,
    /// The process that opened it.
    process: rustix::process::Pid,
    settings: Settings,
    components: Vec<Component>,
    /// The last scope's list, kept so that the next one need not allocate.
    pub(crate) spare_tickets: Vec<Ticket>,
    /// Why a barrier has failed, if one has.
    pub(crate) broken_barrier: Option<Error>,
}

struct State {
    ops: Ops,
    posted: Posted,
    unexpected: Unexpected<Kept>,
    /// Offers that a matched probe has taken out of that queue.
    claimed: BTreeSet<Entry>,
    offers: OfferIndex,
    /// The number of the last message that arrived, by which one that is put back finds its place.
    arrivals: u64,
    pool: Pool,
    peers: Peers,
    counters: Counters,
    phase: Phase,
    memory: Option<Arc<dyn Memory>>,
    classifier: Classifier,
    stash: Stash,

    /// Whether any of the lists below may need attention.
    chores: bool,
    /// Whether the chores under way have got anywhere.
    stirred: bool,
    /// Whether they wait for something that wakes no descriptor.
    polling: bool,
    /// Peers with something to send.
    backlog: Vec<Rank>,
    /// Peers that a transport has given up on.
    endings: Vec<Rank>,
    deferred: Arc<Deferred>,
    /// Finished operations whose buffers are not yet free.
    settling: Vec<Id>,
    /// Copies into foreign memory, oldest first.
    writes: VecDeque<(Id, Box<dyn Staged>)>,
    /// Gets and puts under way, and those of them that no transport carries.
    transfers: usize,
    memory_transfers: usize,

    /// Failures, of a peer or of the search for one, that no receive from any source has heard of.
    unreported: VecDeque<Error>,
    /// Whether anything has waited for any source, since the last search for a sender that failed.
    wildcards_used: bool,
    /// The first reason why something sent may not have arrived.
    undelivered: Option<Error>,
    /// The first failure of a send that nobody waits for.
    unseen_failure: Option<Error>,
    /// Buffers to drop and tasks to wake, once the engine is no longer borrowed.
    /// Not an array, since nobody could be told if doubling one failed.
    released: LinkedList<Owner>,
}

impl Engine {
    /// The engine is boxed so that a debugger can find it.
    pub(crate) fn new(
        rank: Rank,
        size: u32,
        settings: Settings,
        stack: Stack,
        directory: Directory,
    ) -> Result<Box<Self>> {
        let Stack { transports, memory, memory_rma, components } = stack;
        let state = State {
            ops: Ops::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            claimed: BTreeSet::new(),
            offers: OfferIndex::default(),
            arrivals: 0,
            pool: Pool::new(&settings, size),
            peers: Peers::new(rank, size, allowance(&settings, size)),
            counters: Counters::default(),
            phase: Phase::Open,
            classifier: Classifier::new(memory.clone()),
            memory,
            stash: Stash::new()?,
            chores: false,
            stirred: false,
            polling: false,
            backlog: Vec::new(),
            endings: Vec::new(),
            deferred: Arc::default(),
            settling: Vec::new(),
            writes: VecDeque::new(),
            transfers: 0,
            memory_transfers: 0,
            unreported: VecDeque::new(),
            wildcards_used: false,
            undelivered: None,
            unseen_failure: None,
            released: LinkedList::new(),
        };
        let engine = Box::new(Self {
            transports: Transports::new(transports, memory_rma),
            state,
            rounds: 0,
            recent: 0,
            armed: false,
            last_glance: Default::default(),
            last_catch_up: Default::default(),
            stall_warning: StallWarning::NoStall,
            fruitless: 0,
            next_report: inspect::next_report(&settings),
            attached: None,
            directory,
            process: rustix::process::getpid(),
            settings,
            components,
            spare_tickets: Vec::new(),
            broken_barrier: None,
        });
        debugger::register(&engine);
        Ok(engine)
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.state.memory.clone()
    }

    pub(crate) fn components(&self) -> &[Component] {
        &self.components
    }

    /// Runs `work`. If that panics, which only a plugged-in transport or a bug can cause, the
    /// engine lets go of every buffer before the frames that own them unwind.
    #[inline(always)]
    pub(crate) fn enter<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        struct Unwinding<'a>(&'a mut Engine);
        impl Drop for Unwinding<'_> {
            fn drop(&mut self) {
                self.0.shut_down();
            }
        }
        let guard = Unwinding(self);
        let result = work(guard.0);
        std::mem::forget(guard);
        result
    }

    /// What the caller must [release](Owner::release) once it has let go of the engine.
    #[inline]
    pub(crate) fn take_released(&mut self) -> Option<LinkedList<Owner>> {
        (!self.state.released.is_empty()).then(|| std::mem::take(&mut self.state.released))
    }
}

/// A copy of `value` to pass from the fast path to a slow one. A large argument goes by address,
/// and passing the original would keep it in memory on the fast path too.
#[inline(always)]
fn aside<T: Copy>(value: T) -> T {
    std::hint::black_box(value)
}

impl Drop for Engine {
    fn drop(&mut self) {
        debugger::unregister(self);
        // A panicking rank must look dead to its peers, not finished.
        if !std::thread::panicking() {
            self.enter(Self::close_on_drop);
        }
        self.shut_down();
    }
}
