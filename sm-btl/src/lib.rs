#![doc = include_str!("../README.md")]

mod config;
mod connection;
mod control;
mod counters;
mod cpu;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzzing;
mod inbox;
mod progress;
mod ring;
mod rma;
mod shm;
mod stores;
mod sync;

/// The traits that this crate implements, and the types in their signatures.
pub use btl;
pub use config::Config;
pub use endpoint::SmBtl;
pub use stores::Stores;
