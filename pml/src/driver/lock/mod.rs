//! The lock of a shared worker, which is biased towards a thread that uses it alone.

mod biased;
mod policy;
mod sync;

pub(super) use biased::{BiasedLock, LockGuard};
