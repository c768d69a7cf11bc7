//! Ranks as the points of a Cartesian grid.

use std::cmp::Reverse;

use pml::Rank;

/// One dimension of a [`Grid`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    /// The number of ranks along it.
    pub len: u32,
    /// Whether its ends are neighbours.
    pub is_periodic: bool,
}

/// A Cartesian grid of ranks, in which the last coordinate changes fastest.
///
/// ```
/// use coll::pml::Rank;
/// use coll::{Axis, Grid};
///
/// let lens = Grid::balance(12, 2);
/// assert_eq!(lens, [4, 3]);
/// let grid = Grid::new(lens.into_iter().map(|len| Axis { len, is_periodic: len == 3 })).unwrap();
/// assert_eq!(grid.coordinates(Rank(5)), [1, 2]);
/// assert_eq!(grid.shift(Rank(5), 1, 1), Some(Rank(3)));
/// assert_eq!(grid.shift(Rank(5), 0, -2), None);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grid {
    axes: Box<[Axis]>,
    size: u32,
}

impl Grid {
    /// `None` if an axis has no length, or the ranks would be too many to number. With no axes, it
    /// has one rank.
    pub fn new(axes: impl IntoIterator<Item = Axis>) -> Option<Self> {
        let axes: Box<[Axis]> = axes.into_iter().collect();
        let size = axes.iter().try_fold(1_u32, |size, axis| size.checked_mul(axis.len))?;
        (size > 0).then_some(Self { axes, size })
    }

    /// Its dimensions.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Where `rank` is, counting it modulo the size.
    pub fn coordinates(&self, Rank(mut rank): Rank) -> Vec<u32> {
        let mut coordinates = vec![0; self.axes.len()];
        for (coordinate, axis) in coordinates.iter_mut().zip(&self.axes).rev() {
            (*coordinate, rank) = (rank % axis.len, rank / axis.len);
        }
        coordinates
    }

    /// The rank at `coordinates`, which wrap round on periodic axes. `None` if one is beyond the
    /// end of another axis, or there are too few.
    pub fn rank(&self, coordinates: impl IntoIterator<Item = i64>) -> Option<Rank> {
        let mut coordinates = coordinates.into_iter();
        let rank = self.axes.iter().try_fold(0, |rank, axis| {
            let at = coordinates.next()?;
            let wrapped = at.rem_euclid(axis.len.into());
            (axis.is_periodic || at == wrapped).then(|| rank * axis.len + wrapped as u32)
        });
        rank.map(Rank)
    }

    /// The rank that is `distance` from `rank` along an axis, if there is one.
    pub fn shift(&self, rank: Rank, axis: usize, distance: i64) -> Option<Rank> {
        let mut coordinates = Vec::from_iter(self.coordinates(rank).into_iter().map(i64::from));
        let moved = coordinates.get_mut(axis)?;
        *moved = moved.checked_add(distance)?;
        self.rank(coordinates)
    }

    /// Cuts it into grids of the axes that are `kept`. Gives such a grid, and the number of the one
    /// that holds `rank`, which is its colour in a [split](crate::Group::split).
    pub fn slice(&self, rank: Rank, kept: impl Fn(usize) -> bool) -> (Self, u32) {
        let axes = || self.axes.iter().copied().enumerate();
        let dropped = axes().zip(self.coordinates(rank)).filter(|((index, _), _)| !kept(*index));
        let colour = dropped.fold(0, |colour, ((_, axis), at)| colour * axis.len + at);
        let slice = Self::new(axes().filter(|(index, _)| kept(*index)).map(|(_, axis)| axis));
        (slice.expect("it is no larger than the whole"), colour)
    }

    /// The lengths of `count` axes that hold `size` ranks and differ as little as they can, longest
    /// first.
    ///
    /// # Panics
    ///
    /// If there are none, because `size` is zero, or `count` is and `size` is not one.
    pub fn balance(size: u32, count: usize) -> Vec<u32> {
        let low = Vec::from_iter((1..=size.isqrt()).filter(|&it| size.is_multiple_of(it)));
        let mut divisors = Vec::from_iter(low.iter().flat_map(|&it| [it, size / it]));
        divisors.sort_unstable();
        divisors.dedup();
        let mut search = Search { divisors: &divisors, count, lens: Vec::new(), best: None };
        search.extend(size);
        let (_, mut lens) = search.best.expect("no axes hold that many ranks");
        lens.resize(count, 1);
        lens
    }
}

/// A search of the ways to write a number as a product of factors that do not increase.
struct Search<'a> {
    divisors: &'a [u32],
    count: usize,
    /// The factors so far. Those that are one are left out.
    lens: Vec<u32>,
    /// The least difference between the first factor and the last, and those factors.
    best: Option<(u32, Vec<u32>)>,
}

impl Search<'_> {
    /// Of two with the same difference, the one with the longer axes wins.
    fn may_win(&self, spread: u32) -> bool {
        let rank = |spread, lens: &[u32]| (spread, Reverse(lens.first().copied()));
        self.best.as_ref().is_none_or(|(least, lens)| rank(spread, &self.lens) < rank(*least, lens))
    }

    fn extend(&mut self, rest: u32) {
        let left = self.count - self.lens.len();
        if rest == 1 {
            let last = if left == 0 { self.lens.last().copied() } else { None };
            let spread = self.lens.first().map_or(0, |first| first - last.unwrap_or(1));
            if self.may_win(spread) {
                self.best = Some((spread, self.lens.clone()));
            }
            return;
        }
        let most = self.lens.last().copied().unwrap_or(rest);
        let can_reach = |len: u32| len.checked_pow(left.min(32) as u32).is_none_or(|it| it >= rest);
        for &len in self.divisors.iter().take_while(|&&len| len <= most) {
            let spread = self.lens.first().map_or(0, |first| first - len);
            if rest.is_multiple_of(len) && can_reach(len) && self.may_win(spread) {
                self.lens.push(len);
                self.extend(rest / len);
                self.lens.pop();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_three_lengths_differ_less_than_the_balanced_ones() {
        for size in 1..=400_u32 {
            let pairs = (1..=size).flat_map(|a| (1..=a).map(move |b| (a, b)));
            let spreads = pairs.filter(|(a, b)| size.is_multiple_of(a * b) && size / (a * b) <= *b);
            let least = spreads.map(|(a, b)| a - size / (a * b)).min();
            let lens = Grid::balance(size, 3);
            assert!(lens.is_sorted_by(|a, b| a >= b) && lens.iter().product::<u32>() == size);
            assert_eq!(Some(lens[0] - lens[2]), least, "{size}");
        }
    }

    #[test]
    fn extreme_sizes_and_counts_balance() {
        assert!(Grid::balance(1, 0).is_empty());
        assert_eq!(Grid::balance(2_147_483_647, 2), [2_147_483_647, 1]);
        assert_eq!(Grid::balance(1 << 30, 100_000)[29..31], [2, 1]);
        for count in 1..16 {
            assert_eq!(Grid::balance(2_095_133_040, count).iter().product::<u32>(), 2_095_133_040);
        }
    }

    #[test]
    fn a_slice_holds_the_ranks_that_share_the_dropped_coordinates() {
        let grid = Grid::new([2, 3, 4].map(|len| Axis { len, is_periodic: false })).unwrap();
        for rank in (0..24).map(Rank) {
            let at = grid.coordinates(rank);
            assert_eq!(grid.rank(at.iter().map(|&it| it.into())), Some(rank));
            let (slice, colour) = grid.slice(rank, |axis| axis == 1);
            assert_eq!((slice.size(), colour), (3, at[0] * 4 + at[2]));
        }
    }
}
