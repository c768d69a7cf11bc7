//! The arguments that say which part of a buffer belongs to which rank.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use pml::Rank;

/// One block of a buffer for each rank, for the collectives whose blocks vary in length. It counts
/// elements, and cloning it is cheap.
///
/// A rank that has no use for it, such as any but the root of a gather, may pass the default.
///
/// ```
/// # let worker = coll::pml::Worker::join()?;
/// # let mut world = coll::Group::world(&worker)?;
/// let name = format!("{}", world.rank()).into_bytes();
/// let mut lens = vec![0; world.size() as usize];
/// world.all_gather([name.len()], &mut lens)?;
///
/// let mut names = vec![0; lens.iter().sum()];
/// world.all_gather_varying(name, &mut names, &coll::Blocks::counts(lens))?;
/// assert!(names.starts_with(b"rank 0"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Blocks {
    pub(crate) ranges: Arc<[Range<usize>]>,
    /// The elements that a buffer must have.
    pub(crate) end: usize,
    /// Whether they follow one another from the start, with no gaps.
    pub(crate) is_dense: bool,
    pub(crate) overlaps: bool,
}

impl Blocks {
    /// Blocks of these lengths, one after another.
    pub fn counts(counts: impl IntoIterator<Item = usize>) -> Self {
        let mut end = 0_usize;
        Self::ranges(counts.into_iter().map(|count| {
            let start = end;
            end = end.saturating_add(count);
            start..end
        }))
    }

    /// Blocks anywhere in the buffer. Those of an output must not overlap.
    pub fn ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        // An empty block has no place, so it is put where it needs no room.
        let (mut end, mut is_dense, mut is_ascending) = (0, true, true);
        let ranges = Arc::from_iter(ranges.into_iter().map(|range| {
            let range = if range.is_empty() { end..end } else { range };
            is_dense &= range.start == end;
            is_ascending &= range.start >= end;
            end = end.max(range.end);
            range
        }));
        Self { overlaps: !is_ascending && overlaps(&ranges), ranges, end, is_dense }
    }
}

fn overlaps(ranges: &[Range<usize>]) -> bool {
    let mut sorted = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()));
    sorted.sort_unstable_by_key(|range| range.start);
    sorted.windows(2).any(|pair| pair[0].end > pair[1].start)
}

/// The ranks that this one receives from and sends to in a
/// [neighbour exchange](crate::neighbour_exchange). Cloning it is cheap.
///
/// Each rank lists another as a source as often as that one lists it as a destination. The blocks
/// between such a pair keep their order.
///
/// ```
/// use coll::Neighbours;
/// use coll::pml::Rank;
/// use coll::pml::convertor::View;
///
/// # let worker = coll::pml::Worker::join()?;
/// # let mut ring = coll::Group::world(&worker)?;
/// let (Rank(me), size) = (ring.rank(), ring.size());
/// let (left, right) = (Rank((me + size - 1) % size), Rank((me + 1) % size));
/// // What goes left comes from the right. This order also holds when the two are one rank.
/// let neighbours = Neighbours::new([right, left], [left, right]);
///
/// let (row, mut halo) = ([1, 2, 3, 4], [0; 2]);
/// let both_ends = View::strided(&row[..], 0..1, 3, 2)?;
/// ring.neighbour_exchange(both_ends, &mut halo, &neighbours)?;
/// assert_eq!(halo, [1, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Neighbours(Arc<Lists>);

#[derive(Debug, PartialEq, Eq)]
struct Lists {
    sources: Vec<Rank>,
    destinations: Vec<Rank>,
    /// The sources are cut into runs in which no rank comes twice. This marks where each later run
    /// starts.
    repeats: Vec<bool>,
    highest: Option<Rank>,
}

impl Neighbours {
    /// Takes ranks in the group, in the order of their blocks.
    pub fn new(
        sources: impl IntoIterator<Item = Rank>,
        destinations: impl IntoIterator<Item = Rank>,
    ) -> Self {
        let (sources, destinations) = (Vec::from_iter(sources), Vec::from_iter(destinations));
        let mut seen = HashSet::new();
        let repeats = Vec::from_iter(sources.iter().map(|&source| {
            let is_repeat = !seen.insert(source);
            if is_repeat {
                seen = HashSet::from([source]);
            }
            is_repeat
        }));
        let highest = sources.iter().chain(&destinations).copied().max();
        Self(Arc::new(Lists { sources, destinations, repeats, highest }))
    }

    /// The ranks that blocks come from.
    pub fn sources(&self) -> &[Rank] {
        &self.0.sources
    }

    /// The ranks that blocks go to.
    pub fn destinations(&self) -> &[Rank] {
        &self.0.destinations
    }

    /// Whether a receive from source number `index` may still be posted when its turn comes.
    pub(crate) fn must_wait_before(&self, index: usize) -> bool {
        self.0.repeats[index]
    }

    pub(crate) fn highest(&self) -> Option<Rank> {
        self.0.highest
    }
}
