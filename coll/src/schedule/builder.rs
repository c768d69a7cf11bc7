//! What an algorithm writes one pass with.

use std::ops::Range;

use super::topology::Ranks;
use super::{Limits, Pass, Peer, Plan, Side, Space, Span, Step, Topology};

/// Scratch memory is handed out in cache lines.
const LINE: usize = 64;

/// In a pipeline, about this many bytes of a stream may wait at its receiver.
const RUN_AHEAD: usize = 1 << 20;

/// How far an algorithm has got.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cursor {
    pub(super) has_more: bool,
    has_agreed: bool,
    round: usize,
    /// Where the next segment starts.
    offset: usize,
}

impl Cursor {
    pub(super) const START: Self = Self { has_more: true, has_agreed: false, round: 0, offset: 0 };
}

pub(super) struct Builder<'a> {
    pub(super) plan: &'a Plan,
    pub(super) ranks: Ranks<'a>,
    pub(super) limits: &'static Limits,
    cursor: &'a mut Cursor,
    pass: &'a mut Pass,
    is_one_host: bool,
    is_last_segment: bool,
    is_synchronous: bool,
    /// The reduction of a staged operand, which follows the next wait.
    deferred: Option<Step>,
}

impl<'a> Builder<'a> {
    #[inline]
    pub(super) fn new(
        plan: &'a Plan,
        topology: &'a Topology,
        cursor: &'a mut Cursor,
        pass: &'a mut Pass,
    ) -> Self {
        pass.steps.clear();
        (pass.scratch, pass.staging, cursor.has_more) = (0, 0, false);
        let (ranks, &Topology { limits, is_one_host, .. }) =
            (topology.ranks(plan.commutes), topology);
        Self {
            plan,
            ranks,
            limits,
            cursor,
            pass,
            is_one_host,
            is_last_segment: true,
            is_synchronous: false,
            deferred: None,
        }
    }

    /// Spends this pass on `pattern`, unless that has been done, and says whether it did. The
    /// pattern has no data, and makes every rank depend on every other.
    pub(super) fn agrees_first(&mut self, pattern: impl FnOnce(&mut Self)) -> bool {
        if self.cursor.has_agreed {
            return false;
        }
        pattern(self);
        self.wait();
        self.pass.steps.push(Step::Agreed);
        (self.cursor.has_agreed, self.cursor.has_more) = (true, true);
        true
    }

    /// The length of a segment: about `most` bytes, in whole elements.
    #[inline]
    pub(super) fn whole_elements(&self, most: usize) -> usize {
        let element = self.plan.element;
        (most - most % element).max(element)
    }

    /// This pass's part of `total` bytes, which is about `most` long at most.
    #[inline]
    pub(super) fn segment(&mut self, total: usize, most: usize) -> Range<usize> {
        let start = self.cursor.offset;
        let end = match total - start <= most {
            true => total,
            false => total.min(start + self.whole_elements(most)),
        };
        self.is_last_segment = end == total;
        (self.cursor.offset, self.cursor.has_more) = (end, end < total);
        start..end
    }

    /// The same for data that flows one way, in messages of `width` segments. Now and then a pass's
    /// sends wait for their receives, or a quick sender would fill a slow receiver's memory.
    #[inline]
    pub(super) fn paced_segment(
        &mut self,
        total: usize,
        most: usize,
        width: usize,
    ) -> Range<usize> {
        let segment = self.segment(total, most);
        let run = |offset: usize| offset.saturating_mul(width) / RUN_AHEAD;
        self.is_synchronous = !self.is_last_segment && run(segment.start) != run(segment.end);
        segment
    }

    /// The most bytes in a message that is only moved. Two ranks pass nothing on, and do best with
    /// one message. On one host, segments that stay in the cache beat a kernel's copy of a whole
    /// block.
    pub(super) fn longest_moved(&self) -> usize {
        match self.ranks.size {
            ..=2 => usize::MAX,
            _ if self.is_one_host => self.limits.segment,
            _ => self.limits.relayed_segment,
        }
    }

    /// The number of rounds that have [ended](Self::end_rounds).
    #[inline]
    pub(super) fn round(&self) -> usize {
        self.cursor.round
    }

    /// Ends `count` of `total` rounds with this pass, unless they have more segments.
    #[inline]
    pub(super) fn end_rounds(&mut self, count: usize, total: usize) {
        if self.is_last_segment {
            (self.cursor.round, self.cursor.offset) = (self.cursor.round + count, 0);
            self.cursor.has_more = self.cursor.round < total;
        }
    }

    /// Bytes of the input, wherever that is.
    #[inline]
    pub(super) fn input(&self, range: Range<usize>) -> Span {
        Span::new(if self.plan.in_place { Space::Output } else { Space::Input }, range)
    }

    #[inline]
    pub(super) fn output(&self, range: Range<usize>) -> Span {
        Span::new(Space::Output, range)
    }

    /// Scratch memory. Passes that make the same calls get the same bytes, as they were left.
    #[inline]
    pub(super) fn scratch(&mut self, len: usize) -> Span {
        let start = self.pass.scratch;
        self.pass.scratch += len.next_multiple_of(LINE);
        Span::new(Space::Scratch, start..start + len)
    }

    /// Scratch memory for a segment of [`Limits::segment`] that the segment before does not use, so
    /// that it may still be on its way.
    pub(super) fn alternating_scratch(&mut self, segment: &Range<usize>) -> Span {
        if segment.start == 0 && self.is_last_segment {
            return self.scratch(segment.len());
        }
        let most = self.whole_elements(self.limits.segment);
        let buffers = [self.scratch(most), self.scratch(most)];
        buffers[segment.start / most % 2].part(0..segment.len())
    }

    #[inline]
    fn peer(&self, rank: usize) -> Peer {
        Peer { rank: rank as u32, is_last: self.is_last_segment }
    }

    #[inline]
    pub(super) fn send(&mut self, to: usize, data: Span) {
        self.pass.steps.push(Step::Send {
            to: self.peer(to),
            data,
            is_synchronous: self.is_synchronous,
        });
    }

    #[inline]
    pub(super) fn receive(&mut self, from: usize, into: Span) {
        self.pass.steps.push(Step::Receive { from: self.peer(from), into });
    }

    /// Sends to one rank and receives from another, and waits for both.
    #[inline]
    pub(super) fn exchange(&mut self, (to, data): (usize, Span), (from, into): (usize, Span)) {
        self.send(to, data);
        self.receive(from, into);
        self.wait();
    }

    /// Combines a message with `held`. The result is in `into` after the next wait, which must
    /// cover the send just before if that is from `into`.
    #[inline]
    pub(super) fn receive_reduce(&mut self, from: usize, side: Side, held: Span, into: Span) {
        let is_being_sent =
            matches!(self.pass.steps.last(), Some(Step::Send { data, .. }) if *data == into);
        if self.plan.is_plain
            && self.plan.reduces_on_arrival
            && into.len > self.limits.staged
            && !is_being_sent
        {
            let from = self.peer(from);
            return self.pass.steps.push(Step::ReceiveReduce { from, side, held, into });
        }
        let staged = Span::new(Space::Staging, 0..into.len);
        self.pass.staging = self.pass.staging.max(into.len);
        self.receive(from, staged);
        let (left, right) = side.order(staged, held);
        self.deferred = (into.len > 0).then_some(Step::Reduce { left, right, into });
    }

    pub(super) fn reduce(&mut self, left: Span, right: Span, into: Span) {
        self.pass.steps.extend((into.len > 0).then_some(Step::Reduce { left, right, into }));
    }

    /// A copy that continues the one before is joined to it.
    #[inline]
    pub(super) fn copy(&mut self, from: Span, to: Span) {
        debug_assert_eq!(from.len, to.len);
        let is_before = |a: &Span, b: Span| a.space == b.space && a.start + a.len == b.start;
        match self.pass.steps.last_mut() {
            _ if from.len == 0 || from == to => {}
            Some(Step::Copy { from: a, to: b }) if is_before(a, from) && is_before(b, to) => {
                a.len += from.len;
                b.len += from.len;
            }
            _ => self.pass.steps.push(Step::Copy { from, to }),
        }
    }

    #[inline]
    pub(super) fn wait(&mut self) {
        self.wait_leaving(0);
    }

    /// Waits for the receives, and for all but the newest `sends_left` sends.
    #[inline]
    pub(super) fn wait_leaving(&mut self, sends_left: usize) {
        self.pass.steps.push(Step::Wait { sends_left });
        if let Some(reduction) = self.deferred.take() {
            self.pass.steps.push(reduction);
        }
    }

    /// Runs `build` with its messages marked as the last, since their streams have no others.
    pub(super) fn only_once(&mut self, build: impl FnOnce(&mut Self)) {
        let is_last_segment = std::mem::replace(&mut self.is_last_segment, true);
        build(self);
        self.is_last_segment = is_last_segment;
    }
}
