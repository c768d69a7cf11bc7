//! How a pool aligns its buffers and grows.

use crate::Error;

/// How a pool aligns its buffers and grows. All counts are in items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) align: usize,
    pub(crate) initial: usize,
    pub(crate) step: usize,
    pub(crate) max: usize,
}

impl Config {
    /// Buffers aligned to 64 bytes, nothing allocated up front, growth by 16 and no cap.
    pub const fn new() -> Self {
        Self { align: 64, initial: 0, step: 16, max: usize::MAX }
    }

    /// Starts every buffer at a multiple of `align`, which must be a power of two.
    pub const fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// Allocates `initial` items, in one slab, when the pool is made.
    pub const fn initial(self, initial: usize) -> Self {
        Self { initial, ..self }
    }

    /// Adds a slab of `step` items whenever the pool runs dry. It must be at least 1.
    pub const fn step(self, step: usize) -> Self {
        Self { step, ..self }
    }

    /// Never holds more than `max` items.
    pub const fn max(self, max: usize) -> Self {
        Self { max, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if !self.align.is_power_of_two() {
            Err(Error::InvalidConfig("the alignment must be a power of two"))
        } else if self.step == 0 {
            Err(Error::InvalidConfig("the growth step must be at least 1"))
        } else if self.initial > self.max {
            Err(Error::InvalidConfig("the initial size must not exceed the cap"))
        } else {
            Ok(())
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
