//! All-to-all. With `outgoing` of `None`, it works in place, sending from the receive buffer.
//!
//! Each rank chooses the algorithm by the length of its own blocks. Both algorithms start with the
//! rounds of a dissemination barrier, so if ranks choose differently, all know by the end of those.

use std::mem;

use super::{Collective, block};
use crate::datatype::Data;
use crate::error::Result;
use crate::worker::{AnyWorker, zeroed};

/// Up to this length, a block costs less to forward than a message of its own would.
const SHORT: usize = 256;

impl Collective {
    /// For blocks of one length.
    pub(crate) fn alltoall(&self, outgoing: Option<&[Data]>, incoming: &[Data]) {
        let len = block(incoming, 0).len();
        if self.size > 3 && ((1..=SHORT).contains(&len) || self.has_failed()) {
            self.choose_short_algorithm();
            self.bruck(outgoing.unwrap_or(incoming), incoming, len);
        } else {
            self.alltoallv(outgoing, incoming);
        }
    }

    /// Bruck's algorithm: a block travels the distance to its rank one binary digit at a time.
    fn bruck(&self, outgoing: &[Data], incoming: &[Data], len: usize) {
        let size = self.size;
        self.require_exact_lengths();
        // Block number `n` here has to travel, and in the end has travelled, `n` ranks.
        let (mut held, mut arrived) =
            self.attempt(|| Ok((zeroed::<u8>(size * len)?, zeroed::<u8>(size / 2 * len)?)));
        self.copy(&self.around(outgoing, self.rank, size), &Data::of(&mut held));
        for digit in self.doublings() {
            let moving = self.attempt(|| {
                let moving = held.chunks_mut(len).enumerate().filter(|(n, _)| n & digit != 0);
                Data::joined(moving.map(|(_, it)| Data::of(it)))
            });
            let arrived = Data::of(&mut arrived[..moving.len()]);
            self.exchange(self.ahead(digit), &moving, self.behind(digit), &arrived);
            self.copy(&arrived, &moving);
        }
        self.attempt(|| {
            let blocks = (0..size).map(|distance| incoming[self.behind(distance)].clone());
            self.worker.copy(&Data::of(&mut held), &Data::joined(blocks)?)
        });
    }

    /// Pairwise: in each round, every rank sends to the one that is some distance ahead.
    pub(crate) fn alltoallv(&self, outgoing: Option<&[Data]>, incoming: &[Data]) {
        let (size, mut saved) = (self.size, Saved::default());
        let mut round = |distance| {
            let (to, from) = (self.ahead(distance), self.behind(distance));
            let data = match outgoing {
                Some(outgoing) => block(outgoing, to),
                None => &self.attempt(|| saved.outgoing(self.worker, incoming, to, from)),
            };
            self.exchange(to, data, from, block(incoming, from));
        };
        match outgoing {
            Some(outgoing) => self.copy(block(outgoing, self.rank), block(incoming, self.rank)),
            // The sender of a short block has too little room for the one that it gets in return.
            None => self.require_exact_lengths(),
        }
        self.doublings().for_each(&mut round);
        if self.is_short_algorithm() {
            return;
        }
        // Opposite distances go together, so that few blocks are saved at a time.
        let opposites = (1..size).map(|n| if n % 2 == 1 { n.div_ceil(2) } else { size - n / 2 });
        opposites.filter(|distance| !distance.is_power_of_two()).for_each(round);
    }
}

/// For an all-to-all in place: copies of the blocks that are overwritten before they are sent.
#[derive(Default)]
struct Saved {
    /// Each with the rank that it is for.
    waiting: Vec<(usize, Vec<u8>)>,
    /// The copy that was sent last, whose memory the next one may reuse.
    sent: Vec<u8>,
}

impl Saved {
    /// Gets ready to receive the block of `from`, and gives the block for `to`, which stays valid
    /// until the next call.
    fn outgoing(
        &mut self,
        worker: &AnyWorker,
        blocks: &[Data],
        to: usize,
        from: usize,
    ) -> Result<Data> {
        // If the block for `to` was saved, the same round sent the one for `from`.
        if self.position(to).is_none() {
            let (mut copy, len) = (mem::take(&mut self.sent), blocks[from].len());
            if copy.len() < len {
                drop(copy);
                copy = zeroed(len)?;
            }
            worker.copy(&blocks[from], &Data::of(&mut copy[..len]))?;
            self.waiting.push((from, copy));
        }
        let Some(at) = self.position(to) else { return Ok(blocks[to].clone()) };
        self.sent = self.waiting.swap_remove(at).1;
        Ok(Data::of(&mut self.sent[..blocks[to].len()]))
    }

    fn position(&self, rank: usize) -> Option<usize> {
        self.waiting.iter().position(|(to, _)| *to == rank)
    }
}
