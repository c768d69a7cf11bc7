#![doc = include_str!("../README.md")]

// From the top down: what users hold, the executor, and the schedules, which do no I/O.
mod collective;
mod group;
mod operations;
mod request;

mod executor;
mod form;
mod members;
mod sequence;

mod schedule;

mod blocks;
mod buffer;
mod error;
mod grid;
pub mod op;
mod pinned;
mod rank_map;
mod scratch;
mod tag;

#[cfg(test)]
mod properties;

pub use blocks::{Blocks, Neighbours};
pub use buffer::{InPlace, Input, Output, Raw};
pub use collective::Collective;
pub use error::{Cause, Error, Result};
pub use grid::{Axis, Grid};
pub use group::{Bootstrap, Group, Splitting};
pub use operations::*;
/// The workers that groups run on.
pub use pml;
pub use rank_map::RankMap;
pub use request::{Failed, Persistent, Request};
