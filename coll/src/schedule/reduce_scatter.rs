//! Reduce-scatter: round a ring if that keeps the result right and saves time, and otherwise as an
//! all-reduce of which each rank keeps its part.

use super::Side;
use super::all_reduce::{Algorithm, agrees_first};
use super::builder::Builder;

pub(super) fn reduce_scatter(builder: &mut Builder<'_>) {
    let (plan, size) = (builder.plan, builder.ranks.size);
    let total = plan.sent.total(size);
    let is_long = size > 2 && total > builder.limits.short_vector.max(size * builder.limits.staged);
    if !plan.commutes || size != 2 && !is_long {
        keep_part(builder, total);
    } else if size == 2 || !agrees_first(builder) {
        ring(builder);
    }
}

fn keep_part(builder: &mut Builder<'_>, total: usize) {
    let algorithm = match Algorithm::choose(builder, total) {
        // Its passes grow with the ranks, and here a whole pass is in scratch memory.
        Algorithm::Ring => Algorithm::RecursiveHalving,
        algorithm => algorithm,
    };
    let Some(segment) = algorithm.segment(builder, total) else { return };
    let result = builder.scratch(segment.len());
    algorithm.build(builder, builder.input(segment.clone()), result);
    builder.wait();
    let block = builder.plan.sent.block(builder.ranks.me);
    let (start, end) = (block.start.max(segment.start), block.end.min(segment.end));
    if start < end {
        let kept = result.part(start - segment.start..end - segment.start);
        builder.copy(kept, builder.output(start - block.start..end - block.start));
    }
}

/// Each pass takes one segment of every block round the ring, which goes host by host. In place,
/// the result overwrites only input of that pass and earlier ones.
fn ring(builder: &mut Builder<'_>) {
    let (plan, ranks) = (builder.plan, builder.ranks);
    let segment = builder.segment(plan.sent.longest(ranks.size), builder.limits.segment);
    let input = builder.input(0..plan.sent.total(ranks.size));
    let part = |distance| input.part(plan.sent.block(ranks.behind(distance))).clip(&segment);
    let sums = [builder.scratch(segment.len()), builder.scratch(segment.len())];
    let output = builder.output(0..plan.len).clip(&segment);
    let mut sum = part(1);
    for distance in 2..=ranks.size {
        builder.send(ranks.ahead(1), sum);
        let (own, is_result) = (part(distance), distance == ranks.size && !plan.in_place);
        sum = if is_result { output } else { sums[distance % 2].part(0..own.len) };
        builder.receive_reduce(ranks.behind(1), Side::Left, own, sum);
        builder.wait();
    }
    builder.copy(sum, output);
}
