//! All that a schedule depends on, apart from where the ranks are.

use std::ops::Range;
use std::sync::Arc;

use crate::Neighbours;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Neighbours,
}

impl Kind {
    pub(crate) const COUNT: usize = Self::Neighbours as usize + 1;

    pub(crate) fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }
}

/// How a buffer is divided into one block for each rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Split {
    /// Blocks of this many bytes, one after another.
    Equal(usize),
    /// Ranges of elements, and the bytes in an element.
    Varying(Arc<[Range<usize>]>, usize),
}

impl Split {
    /// The bytes of block number `index`.
    #[inline]
    pub(crate) fn block(&self, index: usize) -> Range<usize> {
        match self {
            Self::Equal(len) => index * len..(index + 1) * len,
            Self::Varying(ranges, unit) => ranges[index].start * unit..ranges[index].end * unit,
        }
    }

    /// The bytes in the longest of `count` blocks.
    pub(crate) fn longest(&self, count: usize) -> usize {
        (0..count).map(|index| self.block(index).len()).max().unwrap_or(0)
    }

    /// The bytes in all of `count` blocks.
    pub(crate) fn total(&self, count: usize) -> usize {
        match self {
            Self::Equal(len) => count * len,
            Self::Varying(..) => (0..count).map(|index| self.block(index).len()).sum(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) kind: Kind,
    /// Whether it is the form whose blocks may differ in length.
    pub(crate) is_varying: bool,
    /// Whether there is one buffer where there could be two. That is the output, except in a
    /// scatter.
    pub(crate) in_place: bool,
    /// Whether the buffers are contiguous host memory.
    pub(crate) is_plain: bool,
    pub(crate) commutes: bool,
    pub(crate) reduces_on_arrival: bool,
    pub(crate) root: usize,
    /// The number of ranks on the other side, or zero if the collective stays within one.
    pub(crate) remote: usize,
    /// The bytes of the vector, or of this rank's own block.
    pub(crate) len: usize,
    /// The bytes of one operand. Segments are cut between them.
    pub(crate) element: usize,
    /// The blocks of the input and of the output, where those have any.
    pub(crate) sent: Split,
    pub(crate) received: Split,
    pub(crate) neighbours: Option<Neighbours>,
}

impl Plan {
    /// A plan with no data, which has the same first partners as any other of its kind.
    #[inline]
    pub(crate) const fn empty(kind: Kind) -> Self {
        Self {
            kind,
            is_varying: false,
            in_place: false,
            is_plain: true,
            commutes: true,
            reduces_on_arrival: true,
            root: 0,
            remote: 0,
            len: 0,
            element: 1,
            sent: Split::Equal(0),
            received: Split::Equal(0),
            neighbours: None,
        }
    }

    /// Makes it such a plan, after its lengths have proved wrong.
    pub(crate) fn forget_lengths(&mut self) {
        (self.len, self.sent, self.received) = (0, Split::Equal(0), Split::Equal(0));
    }

    /// A hash of what must be the same on all `size` ranks. Its high bits are the best.
    pub(crate) fn signature(&self, size: usize) -> u64 {
        let mix = |hash: u64, word: usize| {
            (hash.rotate_left(29) ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let is_swap = self.kind == Kind::AllToAll && self.in_place;
        let form = self.kind as usize | usize::from(is_swap) << 4 | usize::from(self.commutes) << 5;
        // Two sides number the root differently.
        let root = if self.remote > 0 { 0 } else { self.root };
        let hash = mix(mix(1, form | root << 8), self.element);
        let has_blocks =
            matches!(self.kind, Kind::Gather | Kind::Scatter | Kind::AllGather | Kind::AllToAll);
        if self.remote > 0 {
            return mix(hash, if has_blocks { usize::MAX } else { self.len });
        }
        let lens = |split: &Split| (0..size).map(|rank| split.block(rank).len()).fold(hash, mix);
        match (self.kind, self.is_varying) {
            (_, false) => mix(hash, self.len),
            (Kind::AllGather, true) => lens(&self.received),
            (Kind::ReduceScatter, true) => lens(&self.sent),
            // Each pair of ranks knows only its own lengths, which the messages show.
            _ => mix(hash, usize::MAX),
        }
    }
}

/// Where the algorithms change. They are the same on every rank; only tests use others.
#[derive(Debug)]
pub(crate) struct Limits {
    /// The most bytes in a message that is reduced. Such a message is eager in shared memory, and
    /// it and its result stay in a core's cache.
    pub(crate) segment: usize,
    /// The most bytes in a message that is only moved between hosts, and in the blocks that a
    /// gather or a scatter holds at a time.
    pub(crate) relayed_segment: usize,
    /// The longest vector for which the number of rounds counts more than the bytes in them.
    pub(crate) short_vector: usize,
    /// The longest message that is cheaper to store and then reduce than to reduce as it arrives.
    pub(crate) staged: usize,
    /// The longest average block, and the most bytes in all, for Bruck's all-gather.
    pub(crate) short_gathered_block: usize,
    pub(crate) short_gathered_total: usize,
    /// The longest block that costs less to forward than a message of its own would.
    pub(crate) short_exchanged_block: usize,
    /// The most ranks among which each may as well send straight to the others.
    pub(crate) few_ranks: usize,
    /// The most ranks that one rank exchanges with at a time.
    pub(crate) window: usize,
}

impl Limits {
    pub(crate) const DEFAULT: Self = Self {
        segment: 128 << 10,
        relayed_segment: 1 << 20,
        short_vector: 32 << 10,
        staged: 512,
        short_gathered_block: 4 << 10,
        short_gathered_total: 4 << 20,
        short_exchanged_block: 256,
        few_ranks: 8,
        window: 32,
    };

    /// Limits at which a few hundred bytes reach every algorithm.
    #[cfg(test)]
    pub(crate) const TINY: Self = Self {
        segment: 40,
        relayed_segment: 100,
        short_vector: 32,
        staged: 16,
        short_gathered_block: 16,
        short_gathered_total: 400,
        short_exchanged_block: 16,
        few_ranks: 3,
        window: 4,
    };
}
