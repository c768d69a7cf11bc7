#![doc = include_str!("../README.md")]

mod ancestors;
mod client;
mod descriptor;
mod detect;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod manager;
mod nesting;
mod notifier;
mod pmi1;
mod pmix;

pub use client::{Client, Config};
pub use error::{Error, Result};
pub use notifier::Notifier;
