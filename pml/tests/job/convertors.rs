//! Non-contiguous data, and convertors that misbehave.

use std::cell::OnceCell;

use pml::{Convert, ConvertError, Error, Pack, Pieces, Rank, Stride, Strided, Tag, Unpack, Worker};
use testkit::{CountingAllocator, assert_pattern, pattern};

use crate::stack::{Stack, on_every_stack, other};

/// A message of `len` bytes with no memory behind it: each piece starts and ends with a byte that
/// depends on its offset. Either side fails on reaching `breaks_at`.
#[derive(Debug, Clone, Copy)]
struct Marks {
    len: usize,
    breaks_at: usize,
    next: usize,
}

impl Marks {
    fn new(len: usize, breaks_at: usize) -> Convert<Self> {
        Convert(Self { len, breaks_at, next: 0 })
    }

    fn at(offset: usize) -> u8 {
        (offset % 251) as u8
    }
}

impl Pack for Marks {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&self, offset: usize, out: &mut [u8]) -> Result<(), ConvertError> {
        if offset + out.len() > self.breaks_at {
            return Err("no more".into());
        }
        (out[0], out[out.len() - 1]) = (Self::at(offset), Self::at(offset + out.len() - 1));
        Ok(())
    }
}

impl Unpack for Marks {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, data: &[u8]) -> Result<(), ConvertError> {
        assert!(offset + data.len() <= self.breaks_at, "no room");
        assert_eq!(offset, self.next);
        self.next += data.len();
        assert_eq!((data[0], data[data.len() - 1]), (Self::at(offset), Self::at(self.next - 1)));
        Ok(())
    }
}

on_every_stack!(
    any_layout_can_be_received_into_any_other,
    a_long_strided_send_needs_little_extra_memory,
    a_failing_convertor_ends_its_own_operation_and_no_other,
    a_convertor_that_fails_amid_an_eager_message_aborts_it
);

fn any_layout_can_be_received_into_any_other(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        for count in [0, 1, 100, 3_000, 60_000] {
            let (len, stride) = (count * 7, Stride { start: 2, block: 7, step: 10, count });
            let message = pattern(5, len);
            let mut spread = vec![0_u8; 2 + count * 10];
            for (block, bytes) in spread[2..].chunks_mut(10).zip(message.chunks(7)) {
                block[..7].copy_from_slice(bytes);
            }
            if worker.rank() == Rank(0) {
                worker.send(peer, &Strided::new(&spread[..], stride)?)?;
                worker.send(peer, &Pieces::new(message.chunks(1_001).chain([&[][..]])))?;
                worker.send(peer, &message)?;
                continue;
            }
            assert_eq!(worker.recv_vec::<u8>(peer)?.1, message);

            let blocks = Box::new(Strided::new(vec![0_u8; spread.len()], stride)?);
            assert_eq!(worker.irecv(peer, blocks).wait()?.1.into_inner(), spread);

            let mut buffer = vec![0; len];
            let (front, back) = buffer.split_at_mut(len / 3);
            assert_eq!(worker.recv(peer, &mut Pieces::new([&mut [][..], front, back]))?.len, len);
            assert_pattern(5, &buffer);
        }
        Ok(())
    });
}

fn a_long_strided_send_needs_little_extra_memory(stack: Stack) {
    // Pages that are only read cost nothing, so the sender's gigabytes are never backed.
    let stride = Stride { start: 0, block: 4096, step: 4104, count: stack.scaled(1 << 18) };
    let len = stride.block * stride.count;
    struct Count(usize);
    impl Unpack for Count {
        fn capacity(&self) -> usize {
            usize::MAX
        }

        fn unpack(&mut self, _: usize, data: &[u8]) -> Result<(), ConvertError> {
            self.0 += data.len();
            Ok(())
        }
    }
    stack.run(2, |worker, _| {
        let (peer, matrix) = ((other(worker), Tag(0)), vec![0_u8; stride.step * stride.count]);
        let (mut count, blocks) = (Convert(Count(0)), Strided::new(&matrix[..], stride)?);
        let (outcome, usage) = CountingAllocator::measure(|| match worker.rank() {
            Rank(0) => worker.send(peer, &blocks),
            _ => worker.recv(peer, &mut count).map(|_| assert_eq!(count.0.0, len)),
        });
        assert!(usage.peak < 16 << 20, "{usage:?}");
        outcome
    });
}

fn a_failing_convertor_ends_its_own_operation_and_no_other(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        let sender = worker.rank() == Rank(0);
        for (len, breaks_at) in [(100, 0), (400_000, 0), (400_000, 399_999)] {
            if sender {
                let error = worker.send(peer, &Marks::new(len, breaks_at)).unwrap_err();
                assert!(matches!(error, Error::Convertor { message, .. } if message == "no more"));
                worker.send(peer, &Marks::new(len, len))?;
                worker.send(peer, "next")?;
                continue;
            }
            // A message of which nothing left is never seen.
            if len > 100 {
                let error = worker.recv(peer, &mut vec![0_u8; len]).unwrap_err();
                assert!(matches!(error, Error::Aborted { rank: Rank(0), .. }), "{error}");
            }
            let error = worker.recv(peer, &mut Marks::new(len, breaks_at)).unwrap_err();
            assert_eq!(error.to_string(), "the convertor failed: it panicked: no room");
            assert_eq!(worker.recv_vec::<u8>(peer)?.1, b"next");
        }
        Ok(())
    });
}

fn a_convertor_that_fails_amid_an_eager_message_aborts_it(stack: Stack) {
    stack.with("eager_limit", "1M").run(2, |worker, _| {
        let (peer, after) = ((other(worker), Tag(0)), (other(worker), Tag(1)));
        let posted = (worker.rank() == Rank(1)).then(|| worker.irecv(peer, vec![0_u8; 400_000]));
        worker.barrier()?;
        let Some(posted) = posted else {
            (0..2).for_each(|_| assert!(worker.send(peer, &Marks::new(400_000, 399_999)).is_err()));
            return worker.send(after, "");
        };
        worker.recv(after, &mut [0_u8; 0])?;
        for error in [posted.wait().unwrap_err().error, worker.recv_vec::<u8>(peer).unwrap_err()] {
            assert!(matches!(error, Error::Aborted { rank: Rank(0), .. }), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_converted_message_can_be_longer_than_4_gib() {
    const LEN: usize = (1 << 32) + 12_345;
    Stack::new("sm").run(2, |worker, _| {
        let (peer, mut marks) = ((other(worker), Tag(0)), Marks::new(LEN, LEN));
        if worker.rank() == Rank(0) {
            return worker.send(peer, &marks);
        }
        assert_eq!((worker.recv(peer, &mut marks)?.len, marks.0.next), (LEN, LEN));
        Ok(())
    });
}

#[test]
fn a_convertor_that_calls_its_worker_gets_an_error() {
    thread_local!(static WORKER: OnceCell<&'static Worker> = const { OnceCell::new() });
    struct Meddler<F>(F);
    impl<F: Fn() -> pml::Result<()> + Sync> Pack for Meddler<F> {
        fn packed_len(&self) -> usize {
            1
        }

        fn pack(&self, _: usize, _: &mut [u8]) -> Result<(), ConvertError> {
            Ok(self.0()?)
        }
    }

    let _watchdog = testkit::watchdog();
    let alone = || {
        let opened = pml::Builder::default().open(Rank(0), 1).unwrap();
        let address = opened.address().to_vec();
        opened.connect(vec![address]).unwrap()
    };
    let (me, refused) = ((Rank(0), Tag(0)), format!("the convertor failed: {}", Error::Reentered));
    let worker = WORKER.with(|cell| *cell.get_or_init(|| Box::leak(alone().into())));
    let meddle = || WORKER.with(|cell| cell.get().unwrap().send(me, "inside"));
    assert_eq!(worker.send(me, &Convert(Meddler(meddle))).unwrap_err().to_string(), refused);

    let handle = alone().into_handle().unwrap();
    let sent = handle.send(me, &Convert(Meddler(|| handle.send(me, "inside"))));
    assert_eq!(sent.unwrap_err().to_string(), refused);
    handle.send(me, "outside").unwrap();
    assert_eq!(handle.recv_vec::<u8>(me).unwrap().1, b"outside");
}

#[test]
fn blocks_that_overlap_or_overrun_are_refused() {
    for (start, block, step, count) in [(0, 3, 2, 2), (1, 2, 4, 3), (0, 1, usize::MAX, 3)] {
        let stride = Stride { start, block, step, count };
        assert!(matches!(Strided::new(&[0_u32; 10][..], stride), Err(Error::Buffer { .. })));
    }
    assert!(
        Strided::new(&[0_u32; 10][..], Stride { start: 0, block: 2, step: 4, count: 3 }).is_ok()
    );
}
