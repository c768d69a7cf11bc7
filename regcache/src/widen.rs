//! Registering more than was asked for, so that a shifting window mostly hits.
//!
//! A window is widened to a fixed grid, not merged with its neighbours: a registration then spans
//! a bounded number of cells however long the window travels, and the work stays linear.

use crate::span::Span;

/// The size of a grid cell, in windows.
const WINDOWS_PER_CELL: usize = 4;

/// The span to register for `window`, if it looks like a shifted copy of one of `neighbours`, the
/// valid registrations that overlap it.
///
/// `safe` yields a span around the window that may be registered too. Without one, the window can
/// only bridge its neighbours, whose pages are known to be good.
pub(crate) fn widen(
    window: Span,
    neighbours: &[Span],
    max_widening: usize,
    safe: impl FnOnce() -> Option<Span>,
) -> Option<Span> {
    let page = rustix::param::page_size();
    let cell = window.len().saturating_mul(WINDOWS_PER_CELL).checked_next_power_of_two();
    let cell = cell.unwrap_or(usize::MAX).min(max_widening) / page * page;
    // Unrelated buffers that merely lie side by side share one page.
    if cell == 0 || neighbours.iter().all(|other| other.intersection(window).len() <= page) {
        return None;
    }
    let bounds = safe().filter(|safe| safe.covers(window) && *safe != window).or_else(|| {
        neighbours.iter().copied().reduce(Span::hull).filter(|hull| hull.covers(window))
    })?;
    Some(window.round_out(cell).intersection(bounds)).filter(|wide| *wide != window)
}
