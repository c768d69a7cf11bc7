//! The cache's behaviour, through its public interface.

mod environment;
mod limits;
mod look_ups;
mod mock;
mod model;
mod operations;
mod races;
#[path = "../support/mod.rs"]
mod support;
mod watching;
mod windows;

use std::sync::Mutex;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;

/// Runs `test` in a process of its own. Every test that watches memory needs one: another test's
/// unmapping would turn its hits into misses, and could take the addresses that it frees.
fn alone(test: impl FnOnce()) {
    // One at a time, since the kernel counts all of a user's pins against each process's limit.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    testkit::processes(1, |_| test());
}
