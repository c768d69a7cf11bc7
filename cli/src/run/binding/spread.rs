//! Dividing all the cores among the ranks, along cache and NUMA lines.
//!
//! The cores are cut in two, with some of the ranks for each side, until every piece has one rank.
//! Each cut follows the largest boundary that leaves every rank three quarters of an even share.

use std::cmp::Reverse;

use super::topology::{Cpu, Level};

/// The hardware threads of one core.
pub(super) type Core<'a> = &'a [Cpu];

/// A run of the sorted `cores` for each rank. There must be a core for every rank.
pub(super) fn spread<'a>(cores: &'a [Core<'a>], ranks: usize) -> Vec<&'a [Core<'a>]> {
    divide(cores, ranks, (cores.len() / ranks * 3).div_ceil(4))
}

/// There are at least `least` cores for every rank, here and on both sides of the cut.
fn divide<'a>(cores: &'a [Core<'a>], ranks: usize, least: usize) -> Vec<&'a [Core<'a>]> {
    if ranks == 1 {
        return vec![cores];
    }
    let cut = Level::ALL.into_iter().find_map(|level| best_cut(cores, ranks, least, level));
    let (at, before) = cut.expect("a cut between any two cores is allowed at the last level");
    let (left, right) = cores.split_at(at);
    [divide(left, before, least), divide(right, ranks - before, least)].concat()
}

/// How many cores and ranks lie before the fairest cut between two parts at `level`.
fn best_cut(
    cores: &[Core<'_>],
    ranks: usize,
    least: usize,
    level: Level,
) -> Option<(usize, usize)> {
    let total = cores.len();
    let boundaries = (1..total).filter(|&at| !cores[at - 1][0].shares(&cores[at][0], level));
    let cuts = boundaries.flat_map(|at| {
        let in_proportion = [at * ranks / total, (at * ranks).div_ceil(total)];
        in_proportion.map(|before| (at, before.clamp(1, ranks - 1)))
    });
    // The cores for each rank on the poorer side, in fixed point.
    const ONE: usize = 1 << 16;
    let poorer = |&(at, before): &(usize, usize)| {
        (at * ONE / before).min((total - at) * ONE / (ranks - before))
    };
    let off_centre = |&(at, _): &(usize, usize)| at.abs_diff(total - at);
    cuts.filter(|cut| poorer(cut) >= least * ONE)
        .max_by_key(|cut| (poorer(cut), Reverse(off_centre(cut))))
}
