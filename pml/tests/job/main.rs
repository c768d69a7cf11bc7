//! Whole jobs of real processes, on every transport.

mod convertors;
mod delivery;
mod failure;
mod foreign;
#[cfg(feature = "usnic")]
mod hosts;
mod leaving;
mod lifetimes;
mod limits;
mod operations;
mod shared_memory;
mod stack;
mod threads;
mod tokens;
mod variables;
#[cfg(feature = "verbs")]
mod verbs;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
