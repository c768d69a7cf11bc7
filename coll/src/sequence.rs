//! The order of a group's collectives, which gives each its lane.

use std::ops::Range;

use crate::members::Channel;

/// Where a collective's messages go, and what tells them from those of the one before in that lane.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Turn {
    pub(crate) lane: Channel,
    pub(crate) number: u32,
}

/// Collectives that all members make in the same order. They take some lanes in turn.
#[derive(Debug)]
pub(crate) struct Sequence {
    lanes: Range<u32>,
    lane: u32,
    number: u32,
}

impl Sequence {
    pub(crate) fn new(lanes: Range<u32>) -> Self {
        Self { lane: lanes.start, lanes, number: 0 }
    }

    #[inline(always)]
    pub(crate) fn next(&self) -> Turn {
        Turn { lane: Channel::lane(self.lane), number: self.number }
    }

    /// Moves on once a collective has been made.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.lane += 1;
        if self.lane == self.lanes.end {
            (self.lane, self.number) = (self.lanes.start, self.number.wrapping_add(1));
        }
    }

    /// Has the next collective take the lane of the last, so that it starts when that has ended.
    pub(crate) fn stay_in_lane(&mut self) {
        self.lanes.clone().skip(1).for_each(|_| self.advance());
    }
}
