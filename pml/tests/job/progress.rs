//! What has been started moves, and a flush says when it has arrived.

use pml::{Any, Deadline, Dest, Error, Rank, Tag};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, counter, on_every_stack, other};

const LONG: usize = 1 << 20;

on_every_stack!(
    a_handles_operations_move_while_it_is_not_called,
    buffered_sends_to_a_waiting_receiver_do_not_run_out_of_space,
    after_a_flush_every_message_is_at_its_receiver,
    sends_can_be_retracted_one_by_one_in_any_order,
    an_expedited_send_ends_without_its_receive_and_keeps_its_place
);

fn a_handles_operations_move_while_it_is_not_called(stack: Stack) {
    stack.with("rendezvous", "copy").start(2, |worker, me| {
        let (peer, handle) = ((other(&worker), Tag(0)), worker.into_handle()?);
        handle.attach_buffer(vec![0; 4 * LONG])?;
        let data = pattern(1, 4 * LONG);
        // In each round rank 0 only starts something, and rank 1 must finish without its calls.
        if handle.rank() == Rank(0) {
            let send = handle.isend(peer, data.clone());
            me.barrier();
            send.wait()?;
            handle.send(Dest::from(peer).buffered(), &data)?;
            me.barrier();
            let receive = handle.irecv(peer, vec![0_u8; 4 * LONG]);
            me.barrier();
            assert_pattern(1, &receive.wait()?.1);
            // Long enough for the background thread to find nothing to do, and to stop looking.
            std::thread::sleep(std::time::Duration::from_millis(20));
            let mut into = vec![0_u8; 4 * LONG];
            // SAFETY: the vector is left alone until the token has ended, which it does once.
            unsafe {
                let raw = pml::Raw::host(into.as_mut_ptr(), into.len());
                let token = handle.start_recv(peer, raw, std::num::NonZeroUsize::MIN)?;
                me.barrier();
                handle.finish(token, |_, _| ()).unwrap();
            }
            assert_pattern(1, &into);
        } else {
            for _ in 0..2 {
                assert_pattern(1, &handle.recv_vec(peer)?.1);
                me.barrier();
            }
            for _ in 0..2 {
                handle.send(peer, &data)?;
                me.barrier();
            }
        }
        handle.close()
    });
}

fn buffered_sends_to_a_waiting_receiver_do_not_run_out_of_space(stack: Stack) {
    let len = stack.scaled(LONG);
    stack.with("eager_limit", "0").run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        worker.attach_buffer(vec![0; 3 * len])?;
        worker.barrier()?;
        for serial in 0..30 {
            match worker.rank() {
                Rank(0) => worker.send(Dest::from(peer).buffered(), &pattern(serial, len))?,
                _ => assert_pattern(serial, &worker.recv_vec(peer)?.1),
            }
        }
        Ok(())
    });
}

fn after_a_flush_every_message_is_at_its_receiver(stack: Stack) {
    let count = stack.scaled(2000);
    stack.run(4, |worker, _| {
        // A barrier of four has no message from rank 0 to rank 3, and so could overtake these.
        let send = |_| worker.isend((Rank(3), Tag(0)), vec![0_u8; 1000]);
        let sends: Vec<_> = (0..count).filter(|_| worker.rank() == Rank(0)).map(send).collect();
        worker.flush()?;
        worker.barrier()?;
        for _ in (0..count).filter(|_| worker.rank() == Rank(3)) {
            let receive = worker.irecv((Any, Any), vec![0_u8; 1000]);
            assert!(!receive.cancel());
            receive.wait()?;
        }
        worker.wait_all(&sends, Deadline::Never)
    });
}

fn an_expedited_send_ends_without_its_receive_and_keeps_its_place(stack: Stack) {
    stack.run(2, |worker, _| {
        let peer = (other(worker), Tag(0));
        // The first is expedited before there is a connection, and the second after its RTS.
        for seed in 0..2 {
            let send = worker.isend(Dest::from(peer).synchronous(), pattern(seed, 5000));
            if seed == 1 {
                worker.flush()?;
            }
            send.expedite();
            send.wait()?;
        }
        worker.barrier()?;
        (0..2).try_for_each(|seed| worker.recv_vec(peer).map(|got| assert_pattern(seed, &got.1)))
    });
}

/// Searching the receiver's queue for each would take minutes.
fn sends_can_be_retracted_one_by_one_in_any_order(stack: Stack) {
    let count = stack.scaled(if stack.family == "sm" { 64_000 } else { 640 });
    stack.run(2, |worker, _| {
        let dest = Dest::new(other(worker), Tag(0)).synchronous();
        if worker.rank() == Rank(0) {
            let mut sends: Vec<_> = (0..count).map(|_| worker.isend(dest, vec![0_u8])).collect();
            worker.flush()?;
            fastrand::Rng::with_seed(1).shuffle(&mut sends);
            for send in sends {
                send.retract();
                assert_eq!(send.wait().unwrap_err().error, Error::Cancelled);
            }
        }
        worker.barrier()?;
        assert_eq!(counter(worker, "pml_unexpected"), 0);
        Ok(())
    });
}
