//! GPUDirect RDMA, between the simulated driver and the model of a network card. IPC is off, as it
//! would be between hosts.

use cuda_rig::{Buffer, Kind, Simulator, gpu};
use pml::{Raw, Worker};
use testkit::{Process, pattern, processes};

use crate::job::{Counted, First, MIB, join, other, sends, ship};

fn join_by_rdma(me: &Process, rendezvous: &str) -> Worker {
    join(me, &[("btl", "verbs"), ("cuda_ipc", "off"), ("rendezvous", rendezvous)])
}

/// The bytes that this rank's card read or wrote, and the bytes that the rank staged.
fn direct_and_staged(counted: &Counted) -> (usize, usize) {
    (counted.of("verbs_get_bytes") + counted.of("verbs_put_bytes"), counted.ipc_and_staged().1)
}

/// The simulator shows a card's writes to the GPU only after a flush, so the data proves that too.
#[test]
fn eight_bytes_or_megabytes_go_straight_to_and_from_the_gpu_and_are_flushed() {
    for (rendezvous, mover) in [("get", 1), ("put", 0)] {
        processes(2, |me| {
            let (sim, gpu, worker) = (Simulator::load(), gpu(0), join_by_rdma(me, rendezvous));
            let cases =
                [(true, true, 8), (true, false, 8), (true, true, 2 * MIB + 3), (false, true, MIB)];
            for (seed, (from, to, len)) in (0..).zip(cases) {
                for first in [First::Receive, First::Message] {
                    let on_device = if sends(&worker) { from } else { to };
                    let buffer =
                        Buffer::new(&gpu, if on_device { Kind::Plain } else { Kind::Host }, len);
                    let (counted, _) = ship(&worker, buffer, seed, first);
                    let direct = if me.rank() == mover { len } else { 0 };
                    assert_eq!(
                        direct_and_staged(&counted),
                        (direct, 0),
                        "{rendezvous}, case {seed}"
                    );
                    assert_eq!(counted.of("cuda_dma_buf_exports"), usize::from(on_device));
                    assert_eq!(counted.of("verbs_dmabuf_registrations"), usize::from(on_device));
                    assert_eq!(counted.of("cuda_flushes") > 0, to && !sends(&worker));
                }
            }
            worker.close().unwrap();
            assert_eq!(sim.count("refusals"), 0);
        });
    }
}

#[test]
fn ranges_that_straddle_pages_of_an_unaligned_allocation_land_exactly() {
    processes(2, |me| {
        let (_, gpu, worker) = (Simulator::load(), gpu(0), join_by_rdma(me, "auto"));
        let (page, len) = (rustix::param::page_size(), 300_001);
        for (at, part) in [(0, 8), (page - 515, 7), (70_001, 100_003), (len - 1, 1)] {
            let buffer = Buffer::new(&gpu, Kind::Plain, len).filled(me.rank().into());
            assert!(!buffer.address().addr().is_multiple_of(page));
            // SAFETY: the range lies in `buffer`.
            let mut range = unsafe { Raw::new(buffer.address().wrapping_add(at), part) };
            let counted = Counted::during(&worker, || match sends(&worker) {
                true => worker.send(other(&worker, 0), &range).unwrap(),
                false => _ = worker.recv(other(&worker, 0), &mut range).unwrap(),
            });
            assert_eq!(direct_and_staged(&counted), (part * me.rank() as usize, 0));
            let mut expected = pattern(me.rank().into(), len);
            expected[at..][..part].copy_from_slice(&pattern(0, len)[at..][..part]);
            assert!(buffer.bytes() == expected, "{part} bytes at {at}");
        }
        worker.close().unwrap();
    });
}

#[test]
fn a_registration_is_reused_until_its_address_has_a_new_buffer_id() {
    processes(2, |me| {
        let (_, gpu, worker) = (Simulator::load(), gpu(0), join_by_rdma(me, "auto"));
        let mut address = None;
        for round in 0..3 {
            let buffer = Buffer::new(&gpu, Kind::Plain, MIB);
            assert_eq!(*address.get_or_insert(buffer.address()), buffer.address());
            let (fresh, buffer) = ship(&worker, buffer, 2 * round, First::Receive);
            let (again, _) = ship(&worker, buffer, 2 * round + 1, First::Receive);
            let names = ["cuda_dma_buf_exports", "verbs_cache_invalidations", "verbs_cache_hits"];
            assert_eq!(names.map(|name| fresh.of(name)), [1, usize::from(round > 0), 0]);
            assert_eq!(names.map(|name| again.of(name)), [0, 0, 1]);
        }
        worker.close().unwrap();
    });
}

#[test]
fn what_the_card_cannot_register_is_staged() {
    processes(2, |me| {
        let (sim, gpu, worker) = (Simulator::load(), gpu(0), join_by_rdma(me, "auto"));
        // At either end: pool memory, then plain memory with no dma-buf and no peer-memory module.
        for (at_fault, pooled) in [(0, true), (1, true), (0, false), (1, false)] {
            let mine = me.rank() == at_fault;
            sim.fail("cuMemGetHandleForAddressRange", 801, if mine { u64::MAX } else { 0 });
            let buffer =
                Buffer::new(&gpu, if mine && pooled { Kind::Pool } else { Kind::Plain }, MIB);
            let (counted, _) = ship(&worker, buffer, at_fault.into(), First::Receive);
            assert_eq!(direct_and_staged(&counted), (0, MIB));
            assert_eq!(counted.of("verbs_declined_registration") > 0, mine);
            assert_eq!(counted.of("cuda_peer_memory_exports") > 0, mine && !pooled);
        }
        worker.close().unwrap();
    });
}
