#![doc = include_str!("../README.md")]

mod address;
mod error;
mod join;
mod layout;
mod pieces;
mod row;
mod shape;
mod view;
mod walk;

pub use error::Error;
pub use layout::Layout;
pub use pieces::Pieces;
pub use shape::Shape;
pub use view::View;
