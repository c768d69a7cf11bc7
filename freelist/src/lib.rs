#![doc = include_str!("../README.md")]

mod classes;
mod config;
mod error;
mod item;
mod pool;
mod shared;
mod slab;

pub use classes::SizeClasses;
pub use config::Config;
pub use error::Error;
pub use item::Item;
pub use pool::{Pool, Stats};
