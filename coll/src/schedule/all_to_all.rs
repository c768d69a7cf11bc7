//! All-to-all, and the exchange with neighbours.

use std::ops::Range;

use super::builder::Builder;
use super::topology::{doublings, wrap};
use super::{Space, Span};

pub(super) fn all_to_all(builder: &mut Builder<'_>) {
    let (plan, size, limits) = (builder.plan, builder.ranks.size, builder.limits);
    if !plan.is_varying && size > limits.few_ranks {
        if plan.len <= limits.short_exchanged_block {
            return bruck(builder);
        }
        if builder.agrees_first(disseminate) {
            return;
        }
    }
    if plan.in_place { swap(builder) } else { direct(builder) }
}

/// The ranks that are `distance` ahead and behind, whatever their hosts.
fn partners(builder: &Builder<'_>, distance: usize) -> (usize, usize) {
    let (me, size) = (builder.ranks.me, builder.ranks.size);
    (wrap(me + distance, size), wrap(me + size - distance, size))
}

/// Bruck's pattern, with no data.
fn disseminate(builder: &mut Builder<'_>) {
    for digit in doublings(builder.ranks.size) {
        let (to, from) = partners(builder, digit);
        builder.exchange((to, Span::EMPTY), (from, Span::EMPTY));
    }
}

/// Bruck's algorithm: a block travels the distance to its rank one binary digit at a time. Each
/// pass is one digit.
fn bruck(builder: &mut Builder<'_>) {
    let (me, size, len) = (builder.ranks.me, builder.ranks.size, builder.plan.len);
    let (digit, bytes) =
        (1 << builder.round(), |blocks: Range<usize>| blocks.start * len..blocks.end * len);
    // Block number `n` here has to travel, and in the end has travelled, `n` ranks.
    let held = builder.scratch(size * len);
    let (outgoing, incoming) = (builder.scratch(size / 2 * len), builder.scratch(size / 2 * len));
    if digit == 1 {
        builder.copy(builder.input(bytes(me..size)), held.part(bytes(0..size - me)));
        builder.copy(builder.input(bytes(0..me)), held.part(bytes(size - me..size)));
    }
    // The runs of blocks whose number has this digit, each with its place in the message.
    let moving = || {
        (digit..size).step_by(2 * digit).zip((0..).step_by(digit)).map(|(first, place)| {
            let count = digit.min(size - first);
            (held.part(bytes(first..first + count)), bytes(place..place + count))
        })
    };
    moving().for_each(|(run, place)| builder.copy(run, outgoing.part(place)));
    let all = 0..moving().last().map_or(0, |(_, place)| place.end);
    let (to, from) = partners(builder, digit);
    builder.exchange((to, outgoing.part(all.clone())), (from, incoming.part(all)));
    moving().for_each(|(run, place)| builder.copy(incoming.part(place), run));
    if 2 * digit >= size {
        for n in 0..size {
            let source = wrap(me + size - n, size);
            builder.copy(held.part(bytes(n..n + 1)), builder.output(bytes(source..source + 1)));
        }
    }
    builder.end_rounds(1, size.next_power_of_two().ilog2() as usize);
}

/// Each pass sends to a window of the ranks ahead, and receives from as many behind. Blocks that
/// vary go whole, since no rank knows the longest.
fn direct(builder: &mut Builder<'_>) {
    let (plan, ranks, done) = (builder.plan, builder.ranks, builder.round());
    let segment = match plan.is_varying {
        true => 0..usize::MAX,
        false => builder.segment(plan.len, builder.longest_moved()),
    };
    let sent = |rank| Span::new(Space::Input, plan.sent.block(rank)).clip(&segment);
    let received = |rank| Span::new(Space::Output, plan.received.block(rank)).clip(&segment);
    let distances = done + 1..ranks.size.min(done + 1 + builder.limits.window);
    distances.clone().map(|it| ranks.ahead(it)).for_each(|to| builder.send(to, sent(to)));
    distances.map(|it| ranks.behind(it)).for_each(|from| builder.receive(from, received(from)));
    if done == 0 {
        builder.copy(sent(ranks.me), received(ranks.me));
    }
    builder.wait();
    builder.end_rounds(builder.limits.window, ranks.size - 1);
}

/// In place: in each round the ranks pair off, and swap their blocks a segment at a time.
fn swap(builder: &mut Builder<'_>) {
    let (me, size) = (builder.ranks.me, builder.ranks.size);
    let partner = wrap(builder.round() + size - me, size);
    if partner != me {
        let block = builder.output(builder.plan.received.block(partner));
        let part = block.part(builder.segment(block.len, builder.limits.segment));
        let saved = builder.scratch(part.len);
        builder.copy(part, saved);
        builder.exchange((partner, saved), (partner, part));
    }
    builder.end_rounds(1, size);
}

/// A rank may be a neighbour several times, and its messages then fill its blocks in order.
pub(super) fn neighbours(builder: &mut Builder<'_>) {
    let plan = builder.plan;
    let Some(neighbours) = &plan.neighbours else { return };
    for (index, to) in neighbours.destinations().iter().enumerate() {
        builder.send(to.0 as usize, builder.input(plan.sent.block(index)));
    }
    for (index, from) in neighbours.sources().iter().enumerate() {
        if neighbours.must_wait_before(index) {
            builder.wait_leaving(usize::MAX);
        }
        builder.receive(from.0 as usize, builder.output(plan.received.block(index)));
    }
}
