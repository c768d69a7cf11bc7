//! Jobs of real processes. The algorithms themselves are tested inside the crate.

mod buffers;
mod failure;
mod forms;
mod groups;
mod hosts;

use coll::Group;
use pml::Worker;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;

/// Runs `body` on each of `size` ranks, with the world and this rank's number.
fn on_world(size: u32, body: impl FnOnce(&mut Group<&Worker>, u32) -> coll::Result<()>) {
    pml::testing::on_processes(size, |worker| {
        let outcome = Group::world(worker).and_then(|mut world| body(&mut world, worker.rank().0));
        outcome.unwrap_or_else(|error| panic!("{}: {error}", worker.rank()));
        // A rank that closed early would fail a failed group's last messages.
        worker.barrier()
    });
}

fn join(me: &testkit::Process) -> Worker {
    pml::testing::join(pml::Builder::from_env().unwrap(), me).unwrap()
}
