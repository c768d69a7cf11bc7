//! Stands in for the crate's `cpu` module. Cache hints mean nothing to loom.

use super::sync::AtomicU64;

pub(crate) fn prefetch_for_write(_: &AtomicU64) {}

pub(crate) fn demote(_: &AtomicU64) {}
