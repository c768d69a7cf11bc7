//! The algorithms, each written once as a resumable schedule with no I/O.
//!
//! A schedule hands out its [`Step`]s one **pass** at a time. Long data takes many passes, each for
//! one **segment**, so neither the steps nor the scratch memory grow with its length.
//!
//! Ranks choose an algorithm by their own counts, which may disagree. Three rules let the executor
//! find that out and still pair every message off:
//!
//! 1. Who sends to whom in an operation's first pass does not depend on any count. An algorithm
//!    that needs other partners first runs that pattern with empty messages, up to
//!    [`Step::Agreed`].
//! 2. The messages of the last segment are marked as such, so a receiver can tell when a sender's
//!    stream has ended, however long it is.
//! 3. At most one receive from each rank is posted at a time, since a stream may end early.

mod across;
mod all_gather;
mod all_reduce;
mod all_to_all;
mod builder;
mod gather;
mod plan;
mod reduce_scatter;
mod rooted;
mod scan;
#[cfg(test)]
mod simulation;
mod topology;
mod tree;

use std::ops::Range;

use self::builder::{Builder, Cursor};
pub(crate) use self::plan::{Kind, Limits, Plan, Split};
pub(crate) use self::topology::{Hosts, Topology};

/// The memory that steps work on. Each is a sequence of bytes, packed if its layout has gaps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Input,
    Output,
    Scratch,
    /// Where an operand waits that cannot be reduced as it arrives.
    Staging,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) space: Space,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { space: Space::Scratch, start: 0, len: 0 };

    #[inline]
    fn new(space: Space, range: Range<usize>) -> Self {
        Self { space, start: range.start, len: range.end - range.start }
    }

    /// The bytes at `range`, counting from this span's start.
    #[inline]
    fn part(self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        Self::new(self.space, self.start + range.start..self.start + range.end)
    }

    /// The same for a range that may reach beyond its end.
    fn clip(self, range: &Range<usize>) -> Self {
        self.part(range.start.min(self.len)..range.end.min(self.len))
    }
}

/// Which operand of a reduction is the one that arrives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Left,
    Right,
}

impl Side {
    /// Puts the operands in order.
    #[inline]
    pub(crate) fn order<T>(self, incoming: T, held: T) -> (T, T) {
        if self == Self::Left { (incoming, held) } else { (held, incoming) }
    }
}

/// The other end of a message, by its rank in the group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) rank: u32,
    /// Whether the message belongs to the last segment.
    pub(crate) is_last: bool,
}

/// Sends and receives only start. Copies and reductions are done at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Step {
    Send {
        to: Peer,
        data: Span,
        /// Whether it ends only once its receive is posted.
        is_synchronous: bool,
    },
    Receive {
        from: Peer,
        into: Span,
    },
    /// Combines a message with `held` as it arrives. Both spans are contiguous host memory.
    ReceiveReduce {
        from: Peer,
        side: Side,
        held: Span,
        into: Span,
    },
    Copy {
        from: Span,
        to: Span,
    },
    /// `into` is one of the operands, or overlaps neither.
    Reduce {
        left: Span,
        right: Span,
        into: Span,
    },
    /// Waits for every receive, and for every send but the newest few.
    Wait {
        sends_left: usize,
    },
    /// From here on all ranks are known to have the same plan. If one fails before, all do.
    Agreed,
}

/// One rank's part in one collective.
#[derive(Debug)]
pub(crate) struct Schedule {
    pub(crate) plan: Plan,
    pub(crate) topology: Topology,
    cursor: Cursor,
    pass: Pass,
}

/// The steps of one pass, and the memory that they need.
#[derive(Debug, Default)]
pub(crate) struct Pass {
    pub(crate) steps: Vec<Step>,
    pub(crate) scratch: usize,
    pub(crate) staging: usize,
}

impl Schedule {
    pub(crate) fn new(plan: Plan, topology: Topology) -> Self {
        Self { plan, topology, cursor: Cursor::START, pass: Pass::default() }
    }

    /// Goes back to before the first pass.
    #[inline]
    pub(crate) fn rewind(&mut self) {
        self.cursor = Cursor::START;
        self.pass.steps.clear();
    }

    #[inline]
    pub(crate) fn pass(&self) -> &Pass {
        &self.pass
    }

    #[inline]
    pub(crate) fn has_more(&self) -> bool {
        self.cursor.has_more
    }

    /// Replaces the pass with the next, of which there [must be one](Self::has_more).
    pub(crate) fn next_pass(&mut self) {
        let builder =
            &mut Builder::new(&self.plan, &self.topology, &mut self.cursor, &mut self.pass);
        match self.plan.kind {
            _ if self.plan.remote > 0 => across::next_pass(builder),
            Kind::Barrier => all_gather::barrier(builder),
            Kind::Broadcast => rooted::broadcast(builder),
            Kind::Reduce => rooted::reduce(builder),
            Kind::AllReduce => all_reduce::all_reduce(builder),
            Kind::ReduceScatter => reduce_scatter::reduce_scatter(builder),
            Kind::Scan | Kind::ExclusiveScan => scan::scan(builder),
            Kind::Gather => gather::gather(builder),
            Kind::Scatter => gather::scatter(builder),
            Kind::AllGather => all_gather::all_gather(builder),
            Kind::AllToAll => all_to_all::all_to_all(builder),
            Kind::Neighbours => all_to_all::neighbours(builder),
        }
    }
}
