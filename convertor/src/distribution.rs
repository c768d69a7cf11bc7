//! Dealing the elements of an array out to processes.

/// One process's share of one dimension of an array, for [`Layout::darray`](crate::Layout::darray).
///
/// The dimension is cut into blocks, of which the last may be short, and they go to the processes
/// in turn. Blocks of `len.div_ceil(processes)` therefore give each process one piece.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Distribution {
    /// The array's length in this dimension.
    pub len: usize,
    /// The number of elements in a block.
    pub block: usize,
    /// The number of processes in this dimension.
    pub processes: usize,
    /// Which of them this is, from zero.
    pub process: usize,
}

impl Distribution {
    pub(crate) fn is_valid(&self) -> bool {
        self.block > 0 && self.process < self.processes
    }

    /// The number of whole blocks that the process gets.
    pub(crate) fn whole_blocks(&self) -> usize {
        (self.len / self.block).saturating_sub(self.process).div_ceil(self.processes)
    }

    /// The length of the short block at the end, or zero if another process gets it.
    pub(crate) fn short_block(&self) -> usize {
        let is_mine = self.len / self.block % self.processes == self.process;
        if is_mine { self.len % self.block } else { 0 }
    }
}
