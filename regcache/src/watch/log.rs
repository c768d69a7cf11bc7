//! The ring through which the monitor tells every cache what has changed.
//!
//! It has one writer, which never waits. Each reader keeps its own cursor, and finds out if it has
//! been overtaken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::thread;

use crate::span::{SharedSpan, Span};

const CAPACITY: u64 = 4096;

pub(crate) struct Log {
    /// Odd while the writer may hold events that the kernel counts as read.
    phase: AtomicU64,
    /// How many records have ever been published.
    head: AtomicU64,
    records: Box<[SharedSpan]>,
}

impl Log {
    pub(super) fn new() -> Self {
        let records = (0..CAPACITY).map(|_| SharedSpan::default()).collect();
        Self { phase: AtomicU64::new(0), head: AtomicU64::new(0), records }
    }

    /// Runs `fetch`, which takes events from the kernel and publishes them. For one thread only.
    pub(super) fn write(&self, fetch: impl FnOnce(&dyn Fn(Span))) {
        self.phase.fetch_add(1, SeqCst);
        // Pairs with the fence in `wait_for_writer`: a thread that sees the kernel's side of a read
        // sees this phase.
        fence(SeqCst);
        fetch(&|span| {
            let head = self.head.load(Relaxed);
            // Pairs with the fence in `read`: a thread that sees part of this record sees `head`.
            fence(Release);
            self.records[(head % CAPACITY) as usize].store(span);
            // Pairs with the load in `head`.
            self.head.store(head + 1, Release);
        });
        // Pairs with the loads in `wait_for_writer`.
        self.phase.fetch_add(1, Release);
    }

    /// Waits until the events that have been taken from the kernel so far are published.
    #[inline]
    pub(crate) fn wait_for_writer(&self) {
        // Pairs with the fence in `write`, through the kernel: a `check_drained` before this loaded
        // a count that fell after the writer's read. Only loads need ordering here, so this is
        // enough.
        fence(Acquire);
        let phase = self.phase.load(Acquire);
        while phase % 2 == 1 && self.phase.load(Acquire) == phase {
            thread::yield_now();
        }
    }

    #[inline]
    pub(crate) fn head(&self) -> u64 {
        self.head.load(Acquire)
    }

    /// The record at `cursor`, which is below [`head`](Self::head), unless it was overwritten.
    pub(crate) fn read(&self, cursor: u64) -> Option<Span> {
        let span = self.records[(cursor % CAPACITY) as usize].load();
        fence(Acquire);
        (self.head.load(Relaxed) - cursor < CAPACITY).then_some(span)
    }
}
