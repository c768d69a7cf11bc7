//! Whole jobs of real processes, on every transport.

mod delivery;
#[cfg(feature = "usnic")]
mod hosts;
mod stack;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
