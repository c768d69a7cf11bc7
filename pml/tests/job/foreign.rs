//! Memory that faults when the host touches it.

use std::sync::Arc;

use btl::opaque::{Buffer, Config, Failure, OpaqueMemory};
use pml::{Deadline, Dest, Error, Rank, Raw, Result, Tag, Worker};
use testkit::{assert_pattern, pattern, processes};

use crate::stack::{Stack, counter, on_every_stack, other};

/// A buffer in either kind of memory.
enum Place {
    Host(Vec<u8>),
    Foreign(Buffer),
}

impl Place {
    fn new(memory: Option<&OpaqueMemory>, bytes: Vec<u8>) -> Self {
        let Some(memory) = memory else { return Self::Host(bytes) };
        let buffer = memory.allocate(bytes.len()).unwrap();
        buffer.upload(0, &bytes);
        Self::Foreign(buffer)
    }

    fn raw(&mut self) -> Raw {
        let (address, len) = match self {
            Self::Host(bytes) => (bytes.as_mut_ptr(), bytes.len()),
            Self::Foreign(buffer) => (buffer.address(), buffer.region().len),
        };
        // SAFETY: each test keeps its buffers, untouched, until their operations are over.
        unsafe { Raw::new(address, len) }
    }

    fn bytes(self) -> Vec<u8> {
        match self {
            Self::Host(bytes) => bytes,
            Self::Foreign(buffer) => buffer.download(),
        }
    }
}

fn run(stack: &Stack, body: impl FnOnce(&Worker, &OpaqueMemory) -> Result<()>) {
    processes(2, |me| {
        let memory = OpaqueMemory::new(Config::default()).unwrap();
        let builder = stack.builder().device_memory(Arc::new(memory.clone()));
        let worker = pml::testing::join(builder, me).unwrap();
        body(&worker, &memory).and_then(|()| worker.close()).unwrap();
    });
}

on_every_stack!(
    every_pairing_of_memories_arrives_expected_or_not,
    a_failed_device_copy_is_an_error_of_that_operation
);

fn every_pairing_of_memories_arrives_expected_or_not(stack: Stack) {
    run(&stack, |worker, memory| {
        let kinds = [None, Some(memory)];
        let pairings = kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to)));
        for (from, to) in pairings {
            for rank in [other(worker), worker.rank()] {
                for (len, early) in
                    [1, 9_000, 700_001].into_iter().flat_map(|len| [(len, true), (len, false)])
                {
                    let (mut data, mut buffer) =
                        (Place::new(from, pattern(3, len)), Place::new(to, vec![0; len]));
                    let posted = (!early).then(|| worker.irecv((rank, Tag(0)), buffer.raw()));
                    worker.barrier()?;
                    let send = worker.isend((rank, Tag(0)), data.raw());
                    let receive = posted.unwrap_or_else(|| {
                        worker.probe((rank, Tag(0)), Deadline::Never).unwrap();
                        worker.irecv((rank, Tag(0)), buffer.raw())
                    });
                    receive.wait()?;
                    assert_pattern(3, &buffer.bytes());
                    send.wait()?;
                }
            }
        }
        assert!(
            counter(worker, "pml_staged_reads") > 0 && counter(worker, "pml_staged_writes") > 0
        );

        worker.attach_buffer(vec![0; 200_000]).unwrap();
        let dest = Dest::new(other(worker), Tag(0)).buffered();
        worker.send(dest, &Place::new(Some(memory), pattern(4, 200_000)).raw())?;
        assert_pattern(4, &worker.recv_vec((other(worker), Tag(0)))?.1);
        Ok(())
    });
}

fn a_failed_device_copy_is_an_error_of_that_operation(stack: Stack) {
    run(&stack, |worker, memory| {
        let (peer, len) = ((other(worker), Tag(0)), 500_000);
        let mut device = Place::new(Some(memory), vec![0; len]);
        for failure in [Failure::AtStart, Failure::AtEnd] {
            if worker.rank() == Rank(0) {
                memory.fail(failure, 2);
                assert!(matches!(worker.send(peer, &device.raw()), Err(Error::Buffer { .. })));
                memory.fail(failure, 2);
                assert!(matches!(worker.recv(peer, &mut device.raw()), Err(Error::Buffer { .. })));
                memory.mend();
            } else {
                assert!(matches!(worker.recv_vec::<u8>(peer), Err(Error::Aborted { .. })));
                worker.send(peer, &vec![1_u8; len])?;
            }
            worker.barrier()?;
        }
        Ok(())
    });
}
