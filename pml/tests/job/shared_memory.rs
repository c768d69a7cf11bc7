//! What only a transport with single-copy transfers can show.

use std::os::fd::AsFd;
use std::ptr::null_mut;

use pml::{Rank, Raw, Tag};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use testkit::{assert_pattern, deny_syscalls, pattern};

use crate::stack::{Stack, counter, other};

#[test]
fn an_8_mib_receive_completes_while_its_sender_sleeps() {
    Stack::new("sm").run(2, |worker, me| {
        let peer = (other(worker), Tag(0));
        if worker.rank() == Rank(0) {
            let send = worker.isend(peer, pattern(1, 8 << 20));
            // The sender makes no call until the receiver has everything.
            me.barrier();
            send.wait()?;
        } else {
            assert_eq!(worker.recv_vec::<u8>(peer)?.1, pattern(1, 8 << 20));
            me.barrier();
        }
        Ok(())
    });
}

#[test]
fn with_cross_memory_calls_denied_8_mib_arrives_by_copy() {
    Stack::new("sm").run(2, |worker, me| {
        let peer = (other(worker), Tag(0));
        worker.barrier()?;
        deny_syscalls(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], libc::EPERM);
        // A sender that polls could pass the data through the ring before the denial shows.
        if worker.rank() == Rank(0) {
            let send = worker.isend(peer, pattern(1, 8 << 20));
            me.barrier();
            send.wait()?;
            assert_eq!(counter(worker, "pml_copies"), 1);
            return Ok(());
        }
        let receive = worker.irecv(peer, vec![0; 8 << 20]);
        while counter(worker, "pml_declined_transfers") == 0 {
            worker.progress();
        }
        me.barrier();
        assert_pattern(1, &receive.wait()?.1);
        Ok(())
    });
}

/// 4 GiB that are all the same 16 MiB of memory, then `tail` bytes of their own.
fn wide_buffer(tail: usize) -> *mut u8 {
    const WINDOW: usize = 16 << 20;
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    let window = memfd_create("window", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&window, WINDOW as u64).unwrap();
    // SAFETY: the first call picks fresh addresses, and the others replace only parts of those.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let base = mmap_anonymous(null_mut(), (1 << 32) + tail, rights, flags).unwrap();
        for offset in (0..1 << 32).step_by(WINDOW) {
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
            mmap(base.add(offset), WINDOW, rights, flags, window.as_fd(), 0).unwrap();
        }
        base.cast()
    }
}

#[test]
fn a_message_can_be_longer_than_4_gib() {
    const TAIL: usize = 1_000_003;
    Stack::new("sm").run(2, |worker, _| {
        let (peer, base, len) = ((other(worker), Tag(0)), wide_buffer(TAIL), (1 << 32) + TAIL);
        // SAFETY: the mapping is never removed, and is used by one thing at a time.
        let (mut whole, part) = unsafe {
            (Raw::host(base, len), |at, len| std::slice::from_raw_parts_mut(base.add(at), len))
        };
        if worker.rank() == Rank(0) {
            part(0, TAIL).copy_from_slice(&pattern(1, TAIL));
            part(1 << 32, TAIL).copy_from_slice(&pattern(2, TAIL));
            return worker.send(peer, &whole);
        }
        assert_eq!((worker.recv(peer, &mut whole)?.len, counter(worker, "pml_gets")), (len, 1));
        assert_pattern(1, part(0, TAIL));
        assert_pattern(2, part(1 << 32, TAIL));
        Ok(())
    });
}
