//! Opaque memory is as strict as a device's.

use std::task::Poll;

use btl::harness::processes;
use btl::opaque::{Buffer, Config, Failure, OpaqueMemory};
use btl::{ErrorKind, Memory, Result, Staged};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::counter;

fn memory() -> OpaqueMemory {
    let mut config = Config::default();
    (config.capacity, config.piece, config.delay) = (4096, 16, 2);
    OpaqueMemory::new(config).unwrap()
}

fn write(memory: &OpaqueMemory, to: &Buffer, at: usize, data: &[u8]) -> Result<Box<dyn Staged>> {
    // SAFETY: this memory checks every range itself, when a copy starts and when it ends.
    unsafe { memory.write(to.address().wrapping_add(at), data) }
}

fn finish(mut copy: Box<dyn Staged>) -> Result<Vec<u8>> {
    loop {
        if let Poll::Ready(result) = copy.poll() {
            return result.map(<[u8]>::to_vec);
        }
    }
}

#[test]
fn the_host_faults_when_it_reads_or_writes() {
    processes(3, |me| {
        let buffer = memory().allocate(8).unwrap();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        me.expect_death();
        // SAFETY: a volatile access outside all of Rust's allocations; it traps, as it is meant to.
        unsafe {
            match me.rank() {
                0 => _ = buffer.address().read_volatile(),
                1 => buffer.address().write_volatile(1),
                _ => {}
            }
        }
        assert_eq!(me.all_gather(b"alive"), [&b""[..], b"", b"alive"]);
    });
}

#[test]
fn data_moves_only_when_a_copy_ends() {
    let memory = memory();
    let buffer = memory.allocate(4).unwrap();
    buffer.upload(0, b"....");
    let mut copy = write(&memory, &buffer, 1, b"ab").unwrap();
    assert!(copy.poll().is_pending() && copy.poll().is_pending());
    assert_eq!((buffer.download(), counter(&memory, "in_flight")), (b"....".to_vec(), 1));
    assert_eq!(copy.poll(), Poll::Ready(Ok(&b"ab"[..])));
    assert_eq!((buffer.download(), counter(&memory, "in_flight")), (b".ab.".to_vec(), 0));

    // Asking again, or dropping, does not copy again.
    buffer.upload(1, b"c");
    assert_eq!(copy.poll(), Poll::Ready(Ok(&b"ab"[..])));
    drop(copy);
    // A dropped copy has ended.
    drop(write(&memory, &buffer, 3, b"d"));
    // SAFETY: the buffer outlives the copy.
    assert_eq!(finish(unsafe { memory.read(buffer.address(), 4) }.unwrap()).unwrap(), b".cbd");
}

#[test]
fn addresses_are_reused_under_fresh_ids() {
    let memory = memory();
    let [first, second] = [1000, 1000].map(|len| memory.allocate(len).unwrap());
    let (address, old) = (first.address(), memory.classify(first.address()).unwrap());
    assert_eq!(memory.classify(address.wrapping_add(999)), Some(old));
    assert_eq!(memory.classify(address.wrapping_add(1000)), None);
    assert_eq!(memory.classify(b"host".as_ptr()), None);
    assert_eq!(memory.allocate(2049).unwrap_err().kind(), ErrorKind::Exhausted);
    drop(first);
    assert_eq!(memory.classify(address), None);

    let third = memory.allocate(500).unwrap();
    let ids = [&second, &third].map(|buffer| memory.classify(buffer.address()).unwrap().id);
    assert_eq!(third.address(), address);
    assert!(ids[0] != ids[1] && !ids.contains(&old.id));
}

#[test]
fn copies_fail_when_told_to_and_move_nothing() {
    let memory = memory();
    let buffer = memory.allocate(1).unwrap();
    memory.fail(Failure::AtEnd, 1);
    assert!(finish(write(&memory, &buffer, 0, b"a").unwrap()).is_ok());
    assert!(finish(write(&memory, &buffer, 0, b"b").unwrap()).is_err());
    memory.fail(Failure::AtStart, 0);
    assert!(write(&memory, &buffer, 0, b"c").is_err());
    assert_eq!(buffer.download(), b"a");
    memory.mend();
    assert!(finish(write(&memory, &buffer, 0, b"d").unwrap()).is_ok());
}

#[test]
fn each_misuse_is_an_error_and_is_counted() {
    let memory = memory();
    let buffer = memory.allocate(32).unwrap();
    assert!(write(&memory, &buffer, 0, &[0; 17]).is_err());
    assert!(write(&memory, &buffer, 30, &[0; 3]).is_err());
    let orphan = write(&memory, &buffer, 0, &[7]).unwrap();
    drop(buffer);
    let heir = memory.allocate(32).unwrap();
    assert!(finish(orphan).is_err());
    assert!(!heir.download().contains(&7));
    assert_eq!(counter(&memory, "misuses"), 3);
}
