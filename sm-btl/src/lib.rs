#![doc = include_str!("../README.md")]

mod config;
mod connect;
mod copy;
mod counters;
mod doorbell;
mod endpoint;
mod hello;
mod inbox;
mod link;
mod mapping;
mod progress;
mod ring;
mod rma;
mod segment;
mod switchboard;
mod sync;

pub use config::Config;
pub use endpoint::SmBtl;
