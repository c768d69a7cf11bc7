//! Inclusive and exclusive scan: by recursive doubling, or in a pipeline from each rank to the
//! next.

use std::ops::Range;

use super::builder::Builder;
use super::topology::doublings;
use super::{Kind, Side, Span};

/// Doubling sends each segment once in each of its rounds. The pipeline sends it once, but first
/// has to fill.
pub(super) fn scan(builder: &mut Builder<'_>) {
    let (len, size, most) = (builder.plan.len, builder.ranks.size, builder.limits.segment);
    let (segments, rounds) = (len.div_ceil(most).max(1), doublings(size).count());
    let segment = builder.paced_segment(len, most, 1);
    match segments * rounds + 2 < segments + size {
        true => recursive_doubling(builder, segment),
        false => pipeline(builder, segment),
    }
}

/// After each round, `sum` covers twice as many ranks, up to this one.
fn recursive_doubling(builder: &mut Builder<'_>, segment: Range<usize>) {
    let (me, size, len) = (builder.ranks.me, builder.ranks.size, segment.len());
    let (mut sum, output) = (builder.input(segment.clone()), builder.output(segment));
    builder.wait();
    let is_exclusive = builder.plan.kind == Kind::ExclusiveScan;
    let incoming = builder.scratch(len);
    let next_sum = if is_exclusive { builder.scratch(len) } else { output };
    for distance in doublings(size) {
        if me + distance < size {
            builder.send(me + distance, sum);
        }
        let Some(from) = me.checked_sub(distance) else { continue };
        builder.receive(from, incoming);
        builder.wait();
        builder.reduce(incoming, sum, next_sum);
        sum = next_sum;
        match (is_exclusive, distance) {
            (false, _) => {}
            (true, 1) => builder.copy(incoming, output),
            (true, _) => builder.reduce(incoming, output, output),
        }
    }
    if !is_exclusive {
        builder.copy(sum, output);
    }
}

fn pipeline(builder: &mut Builder<'_>, segment: Range<usize>) {
    let (me, size) = (builder.ranks.me, builder.ranks.size);
    if segment.start == 0 {
        builder.only_once(greet_distant_ranks);
    }
    let (mut sum, output) = (builder.input(segment.clone()), builder.output(segment.clone()));
    let is_exclusive = builder.plan.kind == Kind::ExclusiveScan;
    if me > 0 && is_exclusive {
        let (incoming, next_sum) = match builder.plan.in_place {
            true => (builder.alternating_scratch(&segment), builder.alternating_scratch(&segment)),
            false => (output, builder.alternating_scratch(&segment)),
        };
        builder.receive(me - 1, incoming);
        builder.wait_leaving(1);
        builder.reduce(incoming, sum, next_sum);
        builder.copy(incoming, output);
        sum = next_sum;
    } else if me > 0 {
        builder.receive_reduce(me - 1, Side::Left, sum, output);
        builder.wait_leaving(1);
        sum = output;
    } else {
        builder.wait_leaving(1);
    }
    if me + 1 < size {
        builder.send(me + 1, sum);
    }
    if !is_exclusive {
        builder.copy(sum, output);
    }
}

/// Sends and receives the messages that recursive doubling would have and the pipeline lacks.
fn greet_distant_ranks(builder: &mut Builder<'_>) {
    let (me, size) = (builder.ranks.me, builder.ranks.size);
    for distance in doublings(size).skip(1) {
        if me + distance < size {
            builder.send(me + distance, Span::EMPTY);
        }
        if let Some(from) = me.checked_sub(distance) {
            builder.receive(from, Span::EMPTY);
        }
    }
}
