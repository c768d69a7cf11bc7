#![doc = include_str!("../README.md")]

mod config;
mod connect;
mod counters;
mod doorbell;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hello;
mod inbox;
mod link;
mod mapping;
mod progress;
mod ring;
mod rma;
mod segment;
mod stores;
mod switchboard;
mod sync;

/// The traits that this crate implements, and the types in their signatures.
pub use btl;
pub use config::Config;
pub use endpoint::SmBtl;
pub use stores::Stores;
