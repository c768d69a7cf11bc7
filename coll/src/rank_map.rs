//! Ordered sets of ranks.

use std::sync::Arc;

use pml::Rank;

/// Some ranks of the job in an order, in which a rank's position is found in logarithmic time.
/// Cloning it is cheap.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RankMap {
    ranks: Arc<[Rank]>,
    /// Positions in `ranks`, sorted by what is there. `None` if position and rank are the same.
    sorted: Option<Arc<[u32]>>,
}

impl RankMap {
    /// Takes the ranks in their order.
    pub fn new(ranks: impl IntoIterator<Item = Rank>) -> Self {
        let ranks: Arc<[Rank]> = ranks.into_iter().collect();
        let sorted = ranks.iter().zip(0..).any(|(rank, at)| rank.0 != at).then(|| {
            let mut sorted: Vec<_> = (0..ranks.len() as u32).collect();
            sorted.sort_unstable_by_key(|&at| ranks[at as usize]);
            sorted.into()
        });
        Self { ranks, sorted }
    }

    /// The ranks in their order.
    #[inline]
    pub fn as_slice(&self) -> &[Rank] {
        &self.ranks
    }

    /// Where `rank` is among them.
    #[inline]
    pub fn position(&self, rank: Rank) -> Option<usize> {
        match &self.sorted {
            None => Some(rank.0 as usize).filter(|&at| at < self.ranks.len()),
            Some(sorted) => self.search(sorted, rank),
        }
    }

    #[inline(never)]
    fn search(&self, sorted: &[u32], rank: Rank) -> Option<usize> {
        let found = sorted.binary_search_by_key(&rank, |&at| self.ranks[at as usize]);
        found.ok().map(|at| sorted[at] as usize)
    }
}
