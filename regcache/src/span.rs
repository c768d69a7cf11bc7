//! Ranges of addresses.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicUsize;

/// A half-open range of addresses. Unlike `Range`, it is `Copy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
    pub(crate) const ALL: Self = Self { start: 0, end: usize::MAX };

    /// `len` bytes from `start`, cut off at the end of the address space.
    #[inline]
    pub(crate) fn saturating(start: usize, len: usize) -> Self {
        Self { start, end: start.saturating_add(len) }
    }

    pub(crate) fn len(self) -> usize {
        self.end.saturating_sub(self.start)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub(crate) fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }

    pub(crate) fn intersection(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    /// The smallest span that covers both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    /// Moves both ends outward to multiples of `grain`, as far as the address space allows.
    pub(crate) fn round_out(self, grain: usize) -> Self {
        let end = self.end.checked_next_multiple_of(grain).unwrap_or(usize::MAX);
        Self { start: self.start - self.start % grain, end }
    }

    /// The whole pages that this span touches.
    pub(crate) fn pages(self) -> Self {
        self.round_out(rustix::param::page_size())
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// A span whose two ends are each atomic.
#[derive(Default)]
pub(crate) struct SharedSpan {
    start: AtomicUsize,
    end: AtomicUsize,
}

impl SharedSpan {
    #[inline]
    pub(crate) fn load(&self) -> Span {
        Span { start: self.start.load(Relaxed), end: self.end.load(Relaxed) }
    }

    pub(crate) fn store(&self, span: Span) {
        self.start.store(span.start, Relaxed);
        self.end.store(span.end, Relaxed);
    }

    /// Grows to cover `span` too. For one writer at a time.
    pub(crate) fn include(&self, span: Span) {
        let old = self.load();
        self.store(if old.is_empty() { span } else { old.hull(span) });
    }
}
