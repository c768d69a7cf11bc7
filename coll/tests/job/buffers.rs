//! Operators, and buffers that are not plain slices.

use std::sync::Arc;

use btl::opaque::{Config, Failure, OpaqueMemory};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use coll::op::{BitAnd, BitOr, BitXor, Max, Min, Operator, Product, Sum};
use coll::{Blocks, Cause, Group, InPlace, Raw};
use convertor::{Layout, View};
use half::{bf16, f16};
use pml::{Builder, Rank, Worker};
use testkit::{CountingAllocator, processes};

use crate::on_world;

/// Checks an operator against `serial`, at a length that has whole vectors and a tail.
fn check<T: Pod>(
    world: &mut Group<&Worker>,
    value: fn(u32) -> T,
    operator: impl Operator<T>,
    serial: fn(T, T) -> T,
) {
    let of = |rank: u32| Vec::from_iter((0..1003).map(|at| value((at * 7 + rank * 13) % 11 + 1)));
    let expected = Vec::from_iter(of(0).into_iter().zip(of(1)).map(|(a, b)| serial(a, b)));
    let mut result = of(world.rank().0);
    world.all_reduce(InPlace, &mut result, operator).unwrap();
    assert_eq!(cast_slice::<T, u8>(&result), cast_slice::<T, u8>(&expected));
}

#[test]
fn the_usual_operators_give_the_serial_result() {
    on_world(2, |world, _| {
        macro_rules! arithmetic {
            ($($value:expr),+) => {$(
                check(world, $value, Sum, |a, b| a + b);
                check(world, $value, Product, |a, b| a * b);
                check(world, $value, Min, |a, b| if a < b { a } else { b });
                check(world, $value, Max, |a, b| if a > b { a } else { b });
            )+};
        }
        arithmetic!(|it| it as u8, |it| it as i64 - 6, |it| it as f32 / 3.0, |it| it as f64 / -7.0);
        arithmetic!(|it| f16::from_f32(it as f32 / 3.0), |it| bf16::from_f32(it as f32 / 3.0));
        check(world, |it| it as u16, BitAnd, |a, b| a & b);
        check(world, |it| it as u16, BitOr, |a, b| a | b);
        check(world, |it| it as u128, BitXor, |a, b| a ^ b);
        check(world, |it| i8::MAX - it as i8, Sum, i8::wrapping_add);
        let nan_on_one_rank = |it| if it == 5 { f32::NAN } else { 1.0 };
        check(world, nan_on_one_rank, Max, |a, b| a + b - 1.0);
        Ok(())
    });
}

#[test]
fn an_all_reduce_gives_every_rank_the_same_bits_every_time() {
    on_world(5, |world, me| {
        let mut random = fastrand::Rng::with_seed(me.into());
        for len in [5, 3_000, 20_000, 200_000] {
            // Any bits at all, so there are NaNs with payloads, and sums that depend on the order.
            let input =
                Vec::from_iter((0..len).map(|_| f32::from_bits(random.u32(..) | 0x7e00_0000)));
            let (mut first, mut again) = (vec![0.0; len], vec![0.0; len]);
            world.all_reduce(&input, &mut first, Sum)?;
            world.all_reduce(&input, &mut again, Sum)?;
            world.broadcast(&mut again, Rank(3))?;
            assert!(cast_slice::<f32, u32>(&first) == cast_slice::<f32, u32>(&again));
        }
        Ok(())
    });
}

#[test]
fn memory_does_not_grow_with_the_data_even_on_a_rank_that_is_waiting_for_a_late_one() {
    const LEN: usize = 4 << 20;
    on_world(3, |world, me| {
        let (input, mut output) = (vec![1_u32; LEN / 3 * 3], vec![0; LEN / 3 * 3]);
        let mut all = || {
            if me == 2 {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            world.reduce(&input, &mut output, Sum, Rank(1))?;
            world.all_reduce(&input, &mut output, Sum)?;
            world.exclusive_scan(InPlace, &mut output, Sum)?;
            world.reduce_scatter(&input, &mut output[..LEN / 3], Sum)?;
            world.all_to_all(InPlace, &mut output)
        };
        let (outcome, usage) = CountingAllocator::measure(&mut all);
        assert!(usage.peak < 4 << 20, "{usage:?}");
        outcome
    });
}

#[test]
fn a_layout_on_one_side_meets_a_slice_on_the_other() {
    on_world(3, |world, me| {
        // Rank `r` gives the diagonal of its matrix, and the sums go in the first column.
        let matrix = Vec::from_iter((0..9).map(|at| 10 * me + at));
        let (diagonal, column) = (
            Layout::of::<u32>().vector(3, 1, 4).unwrap(),
            Layout::of::<u32>().vector(3, 1, 3).unwrap(),
        );
        let (mut sums, mut plain) = ([0; 9], [0; 3]);
        match me {
            0 => world.all_reduce([0, 4, 8], &mut plain, Sum)?,
            _ => world.all_reduce(
                View::new(&matrix[..], &diagonal).unwrap(),
                &mut View::new(&mut sums[..], &column).unwrap(),
                Sum,
            )?,
        }
        assert!(plain == [30, 42, 54] || sums == [30, 0, 0, 42, 0, 0, 54, 0, 0]);
        Ok(())
    });
}

#[test]
fn bad_blocks_are_refused_before_anything_is_written() {
    on_world(2, |world, _| {
        for blocks in [
            Blocks::ranges([0..2, 1..3]),
            Blocks::ranges([0..2, 3..5]),
            Blocks::counts([2]),
            Blocks::counts([2, usize::MAX]),
        ] {
            let mut output = [9_u32; 4];
            let error = world.all_gather_varying([1, 2], &mut output, &blocks).unwrap_err();
            assert_eq!((error.cause(), output), (Cause::Mismatch, [9; 4]));
        }
        world.barrier()
    });
}

/// The memory faults if the host touches it.
#[test]
fn device_buffers_are_staged_and_a_failed_copy_is_an_error() {
    processes(3, |me| {
        let memory = OpaqueMemory::new(Config::default()).unwrap();
        let builder = Builder::from_env().unwrap().device_memory(Arc::new(memory.clone()));
        let worker = pml::testing::join(builder, me).unwrap();
        let mut world = Group::world(&worker).unwrap();
        let device = |words: Vec<u32>| {
            let buffer = memory.allocate(4 * words.len()).unwrap();
            buffer.upload(0, cast_slice(&words));
            // SAFETY: each buffer outlives its collectives, and is not otherwise used meanwhile.
            (unsafe { Raw::new(buffer.address().cast::<u32>(), words.len()) }, buffer)
        };
        for len in [3, 150_000] {
            let (input, _kept) = device(vec![me.rank() + 1; len]);
            let (mut output, buffer) = device(vec![0; len]);
            let result = || pod_collect_to_vec::<u8, u32>(&buffer.download());
            world.all_reduce(&input, &mut output, Sum).unwrap();
            assert_eq!(result(), vec![6; len]);
            world.scan(InPlace, &mut output, Sum).unwrap();
            assert_eq!(result(), vec![6 * (me.rank() + 1); len]);
            world.all_to_all(&input, &mut output).unwrap();
            assert_eq!(result(), [1, 2, 3].map(|it| vec![it; len / 3]).concat());
        }
        let (input, _kept) = device(vec![0; 3]);
        if me.rank() == 1 {
            memory.fail(Failure::AtEnd, 0);
        }
        me.barrier();
        let error = world.all_reduce(input, &mut [0; 3], Sum).unwrap_err();
        assert_eq!(
            (error.rank(), error.cause(), error.is_revoked()),
            (Rank(1), Cause::Buffer, true)
        );
        worker.barrier().unwrap();
    });
}
