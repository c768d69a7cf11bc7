//! Set-up shared by the workspace's tests.

mod allocator;
mod famine;
mod host;
mod pattern;
mod seccomp;
mod stack;

pub use allocator::{CountingAllocator, Usage};
pub use btl::harness::{Process, Watchdog, processes, watchdog};
pub use famine::{Famine, spare};
pub use host::Host;
pub use pattern::{assert_pattern, pattern};
pub use seccomp::deny_syscalls;
pub use stack::on_small_stack;
