//! All-to-all. With `outgoing` of `None`, what is sent is in the place of what is received.

use super::{Team, around};
use crate::datatype::Data;
use crate::error::Result;
use crate::link::zeroed;

/// Up to this length, a block costs less to forward than a message of its own would.
const SHORT: usize = 256;

impl Team {
    /// For blocks of one length.
    pub(crate) fn alltoall(&self, outgoing: Option<&[Data]>, incoming: &[Data]) -> Result<()> {
        if (1..=SHORT).contains(&incoming[0].len()) && self.size > 3 {
            self.forward(outgoing.unwrap_or(incoming), incoming)
        } else {
            self.alltoallv(outgoing, incoming)
        }
    }

    /// Bruck's algorithm: a block travels the distance to its rank one binary digit at a time.
    fn forward(&self, outgoing: &[Data], incoming: &[Data]) -> Result<()> {
        let (size, len) = (self.size, incoming[0].len());
        // Block number `n` here has to travel, and in the end has travelled, `n` ranks.
        let (mut held, mut arrived) = (zeroed::<u8>(size * len)?, zeroed::<u8>(size / 2 * len)?);
        self.link.copy(&around(outgoing, self.rank, size)?, &Data::of(&mut held))?;
        for digit in self.doublings() {
            let moving = held.chunks_mut(len).enumerate().filter(|(n, _)| n & digit != 0);
            let moving = Data::joined(moving.map(|(_, it)| Data::of(it)))?;
            let arrived = Data::of(&mut arrived[..moving.len()]);
            self.exchange(self.ahead(digit), &moving, self.behind(digit), &arrived)?;
            self.link.copy(&arrived, &moving)?;
        }
        let places = (0..size).map(|distance| incoming[self.behind(distance)].clone());
        self.link.copy(&Data::of(&mut held), &Data::joined(places)?)
    }

    /// Pairwise: in each round, ranks whose sum is that round's number swap blocks.
    pub(crate) fn alltoallv(&self, outgoing: Option<&[Data]>, incoming: &[Data]) -> Result<()> {
        let longest = incoming.iter().map(Data::len).max().filter(|_| outgoing.is_none());
        let mut spare = zeroed::<u8>(longest.unwrap_or(0))?;
        for round in 0..self.size {
            let peer = (round + self.size - self.rank) % self.size;
            let place = &incoming[peer];
            match outgoing {
                Some(outgoing) if peer == self.rank => self.link.copy(&outgoing[peer], place)?,
                Some(outgoing) => self.exchange(peer, &outgoing[peer], peer, place)?,
                None if peer == self.rank => {}
                None => {
                    let saved = Data::of(&mut spare[..place.len()]);
                    self.link.copy(place, &saved)?;
                    self.exchange(peer, &saved, peer, place)?;
                }
            }
        }
        Ok(())
    }
}
