//! Allgather, by Bruck's algorithm: each round doubles the stretch of blocks that a rank holds.

use super::{Collective, block};
use crate::datatype::Data;

impl Collective {
    /// `own` is `None` if it is in place. Blocks may differ in length.
    pub(crate) fn allgather(&self, own: Option<&Data>, blocks: &[Data]) {
        self.require_exact_lengths();
        if let Some(own) = own {
            self.copy(own, block(blocks, self.rank));
        }
        for held in self.doublings() {
            let (from, count) = (self.ahead(held), held.min(self.size - held));
            let (outgoing, incoming) =
                (self.around(blocks, self.rank, count), self.around(blocks, from, count));
            self.exchange(self.behind(held), &outgoing, from, &incoming);
        }
    }
}
