//! Whole jobs of real processes, on every transport.

mod delivery;
mod stack;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
