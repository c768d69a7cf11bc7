#![doc = include_str!("../README.md")]

mod barrier;
mod buffer;
mod builder;
mod card;
mod compose;
#[cfg(feature = "cudarc-0_19")]
pub mod cudarc_0_19;
mod deadline;
mod debugger;
mod driver;
mod engine;
mod envelope;
mod error;
mod handle;
mod matching;
mod message;
#[cfg(doctest)]
mod misuse;
mod request;
mod scope;
mod settings;
#[cfg(feature = "testing")]
pub mod testing;
mod token;
mod variables;
mod wait;
mod worker;

/// The transport traits, for plugging in a transport or a kind of memory of your own.
pub use btl;
pub use buffer::{
    Convert, ConvertError, Owned, Pack, Pieces, Raw, Sink, Source, Stride, Strided, Unpack,
};
pub use builder::{Builder, Unconnected};
/// The crate that defines [`Pod`], for implementing or deriving it.
pub use bytemuck;
/// Plain data, which can be sent as bytes and made from any bytes.
pub use bytemuck::Pod;
pub use compose::Component;
pub use deadline::Deadline;
pub use debugger::tagwire_dump;
pub use driver::{Exclusive, Holder, Shared, Sharing};
pub use envelope::{Any, Context, Dest, Pattern, Rank, Status, Tag};
pub use error::{Error, Result};
pub use handle::Handle;
pub use message::Message;
pub use request::{Failed, Request};
pub use scope::Scope;
pub use settings::Setting;
#[doc(hidden)]
pub use token::ReceiveToken;
pub use variables::{Snapshot, Variable};
pub use wait::Waitable;
pub use worker::Worker;
