#![doc = include_str!("../README.md")]

pub mod carrier;
pub mod proto;
pub mod reassembly;
mod transport;
pub mod udp;

pub use proto::Config;
pub use transport::Usnic;
