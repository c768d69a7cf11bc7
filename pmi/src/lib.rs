#![doc = include_str!("../README.md")]

mod ancestors;
mod client;
mod detect;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod manager;
mod pmi1;
mod pmix;

pub use client::{Client, Config};
pub use error::{Error, Result};
