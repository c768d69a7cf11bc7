//! Memory that a discard may still be emptying.
//!
//! `madvise` is reported before it drops any page, and nothing says when it has finished. Pages
//! pinned in between go stale unseen. A caller's own buffer is safe, since it is not being
//! discarded; but its surroundings are off limits from their first discard until they are unmapped.

use std::array;

use super::uffd::Event;
use crate::span::{SharedSpan, Span};

/// Covers everything discarded and not unmapped since, and more once its slots run out.
///
/// The monitor writes before it publishes the event. Readers need no lock: a slot in use only
/// grows, or loses what was unmapped, so even a torn value covers what they must know of.
pub(super) struct Discards([SharedSpan; 64]);

impl Discards {
    pub(super) fn new() -> Self {
        Self(array::from_fn(|_| SharedSpan::default()))
    }

    pub(super) fn note(&self, event: Event) {
        match event {
            Event::Discarding(span) => self.add(span),
            Event::Unmapped(span) => self.subtract(span),
            Event::Moved(_) => {}
        }
    }

    /// Uses a slot that touches `span`, or else an empty one, or else the nearest.
    fn add(&self, span: Span) {
        let cost = |old: Span| match old.hull(span).len().saturating_sub(old.len()) {
            _ if old.is_empty() => 1,
            growth => growth.saturating_sub(span.len()),
        };
        if let Some(slot) = self.0.iter().min_by_key(|slot| cost(slot.load())) {
            slot.include(span);
        }
    }

    /// Trims the ends of slots. A hole in the middle of one stays covered.
    fn subtract(&self, span: Span) {
        for slot in &self.0 {
            let old = slot.load();
            if old.overlaps(span) && span.start <= old.start {
                slot.store(Span { start: span.end, ..old });
            } else if old.overlaps(span) && old.end <= span.end {
                slot.store(Span { end: span.start, ..old });
            }
        }
    }

    /// Shrinks `around` until it holds nothing discarded outside `core`.
    pub(super) fn exclude(&self, mut around: Span, core: Span) -> Span {
        for discarded in self.0.iter().map(SharedSpan::load).filter(|span| !span.is_empty()) {
            if discarded.start < core.start {
                around.start = around.start.max(discarded.end.min(core.start));
            }
            if discarded.end > core.end {
                around.end = around.end.min(discarded.start.max(core.end));
            }
        }
        around
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discard_stays_excluded_until_unmapped_even_when_slots_run_out() {
        let (discards, mut random) = (Discards::new(), fastrand::Rng::with_seed(1));
        let mut discarded = [false; 2000];
        let one = |at| Span::saturating(at, 1);
        for _ in 0..2000 {
            let span = Span::saturating(random.usize(..1990), random.usize(1..10));
            let discarding = random.bool();
            discards.note(if discarding { Event::Discarding(span) } else { Event::Unmapped(span) });
            discarded[span.range()].fill(discarding);

            let core = random.usize(..2000);
            let around = discards.exclude(Span::saturating(0, 2000), one(core));
            assert!(around.covers(one(core)));
            assert!(around.range().all(|at| at == core || !discarded[at]));
        }
    }
}
