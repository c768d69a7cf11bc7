//! Reference-counted entries that a hit can reach without a lock.
//!
//! A [`Ref`] is like an `Arc` whose memory stays a slot, filled or not, for as long as its
//! [`LookupTable`] exists. A pointer in the table can therefore be followed however old it is: it
//! leads to some slot, whose key is then checked. A hit costs one atomic read-modify-write, and its
//! release another. `tests/model` runs these modules under loom.

mod pool;
mod reference;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::reference::{CacheRef, Origin, Ref};
pub(crate) use self::table::LookupTable;
