#![doc = include_str!("../README.md")]

mod accept;
mod config;
mod connect;
mod counters;
mod cpu;
mod doorbell;
mod endpoint;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hello;
mod inbox;
mod life;
mod link;
mod liveness;
mod mapping;
mod process;
mod progress;
mod ring;
mod rma;
mod segment;
mod sockets;
mod status;
mod stores;
mod sync;
mod waker;

/// The traits that this crate implements, and the types in their signatures.
pub use btl;
pub use config::Config;
pub use endpoint::SmBtl;
pub use stores::Stores;
