//! Runs an ordinary `#[test]` on several processes, and ends tests that hang.
//!
//! On a slow machine, such as an emulator, set `TEST_PATIENCE` to a whole number by which to
//! multiply the time limits.

mod process;
mod watchdog;

pub use process::{Process, processes};
#[cfg(feature = "conformance")]
pub(crate) use watchdog::limit;
pub use watchdog::{Watchdog, watchdog};
