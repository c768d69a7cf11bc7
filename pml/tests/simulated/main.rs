//! Real workers on a simulated network, driven by one thread so that every run is the same.

mod awkward;
mod network;
mod routes;
mod scale;
mod strangers;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
