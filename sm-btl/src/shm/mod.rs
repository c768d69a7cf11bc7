//! The shared memory that an endpoint makes: a segment for each peer, and one doorbell for them all.

pub(crate) mod doorbell;
mod mapping;
pub(crate) mod segment;
pub(crate) mod status;
