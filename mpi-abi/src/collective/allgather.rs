//! Allgather, by Bruck's algorithm: each round doubles the stretch of blocks that a rank holds.

use super::{Team, around};
use crate::datatype::Data;
use crate::error::Result;

impl Team {
    /// `own` is `None` if it is in place. Blocks may differ in length.
    pub(crate) fn allgather(&self, own: Option<&Data>, blocks: &[Data]) -> Result<()> {
        own.map_or(Ok(()), |own| self.link.copy(own, &blocks[self.rank]))?;
        self.doublings().try_for_each(|held| {
            let (from, count) = (self.ahead(held), held.min(self.size - held));
            let (outgoing, incoming) =
                (around(blocks, self.rank, count)?, around(blocks, from, count)?);
            self.exchange(self.behind(held), &outgoing, from, &incoming)
        })
    }
}
