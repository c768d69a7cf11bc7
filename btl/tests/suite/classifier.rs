//! A classifier asks for as long as it has to, and no longer.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use btl::opaque::{Config, OpaqueMemory};
use btl::{Allocation, Classifier, Inspect, Memory, Result, Staged};

#[test]
fn a_memory_that_is_empty_for_now_is_asked_again() {
    let memory = OpaqueMemory::new(Config::default()).unwrap();
    let classifier = Classifier::new(Some(Arc::new(memory.clone())));
    assert!(!classifier.is_foreign(&0));
    let buffer = memory.allocate(8).unwrap();
    assert!(classifier.is_foreign(buffer.address()));
    assert!(!Classifier::default().is_foreign(buffer.address()));
}

/// Counts the questions.
#[derive(Default)]
struct Absent(AtomicUsize);

impl Inspect for Absent {
    fn family(&self) -> &'static str {
        "absent"
    }
}

// SAFETY: it has no address.
unsafe impl Memory for Absent {
    fn classify(&self, _: *const u8) -> Option<Allocation> {
        self.0.fetch_add(1, Relaxed);
        None
    }

    fn is_absent(&self) -> bool {
        true
    }

    fn piece(&self) -> usize {
        1
    }

    unsafe fn read(&self, _: *const u8, _: usize) -> Result<Box<dyn Staged>> {
        unreachable!("no range is this memory's")
    }

    unsafe fn write(&self, _: *mut u8, _: &[u8]) -> Result<Box<dyn Staged>> {
        unreachable!("no range is this memory's")
    }
}

#[test]
fn a_memory_that_is_absent_is_asked_once() {
    let memory = Arc::new(Absent::default());
    let classifier = Classifier::new(Some(memory.clone()));
    assert_eq!(memory.0.load(Relaxed), 0);
    assert!((0..3).all(|_| !classifier.is_foreign(ptr::null())));
    assert_eq!(memory.0.load(Relaxed), 1);
}
