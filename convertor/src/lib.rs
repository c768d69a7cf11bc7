#![doc = include_str!("../README.md")]

mod address;
mod distribution;
mod error;
mod join;
mod layout;
mod pieces;
mod row;
mod shape;
mod signature;
mod view;
mod walk;

pub use distribution::Distribution;
pub use error::Error;
pub use layout::Layout;
pub use pieces::Pieces;
pub use shape::Shape;
pub use signature::{Scalar, Signature};
pub use view::View;
