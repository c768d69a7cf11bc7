//! Transports that are as unhelpful as their contract allows.

use std::collections::VecDeque;
use std::sync::mpsc;

use btl::faulty::Faults;
use pml::{Any, Dest, Rank, Tag};
use testkit::{assert_pattern, pattern};

use crate::network::{bare, drive, faulty, job, network, values};

#[test]
fn random_traffic_arrives_once_in_order_and_intact() {
    let mut used = [0; 5];
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rails: Vec<_> =
            (0..random.u32(1..=3)).map(|_| network(|it| it.window = random.usize(1..8))).collect();
        let (limit, eager) =
            (["0", "20k", "1M"][random.usize(..3)], ["auto", "50k"][random.usize(..2)]);
        let workers = job(3, |_| {
            let builder =
                bare().set("unexpected_limit", limit).unwrap().set("eager_limit", eager).unwrap();
            let add =
                |builder, rail| faulty(builder, rail, (random.u64(..), Faults::all(0.25)), drop);
            rails.iter().fold(builder, add)
        });

        // Each receive names its source and takes any tag, so it must get that source's next message.
        let mut unreceived = vec![VecDeque::new(); 9];
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for step in 0..600_u32 {
            let (from, to) = (random.usize(..3), random.usize(..3));
            let (queue, mut expect) =
                (&mut unreceived[from * 3 + to], |(tag, len), to: usize, from| {
                    receives
                        .push((tag, workers[to].irecv((Rank(from as u32), Any), vec![0_u8; len])));
                });
            match random.u32(..3) {
                0 => {
                    let bits = random.usize(..19);
                    let len = random.usize(..1 << bits);
                    let dest = Dest::new(Rank(to as u32), Tag(step));
                    let dest = if random.u32(..8) == 0 { dest.synchronous() } else { dest };
                    sends.push(workers[from].isend(dest, pattern(step.into(), len)));
                    queue.push_back((step, len));
                }
                1 => queue.pop_front().into_iter().for_each(|next| expect(next, to, from)),
                _ => _ = workers[from].progress(),
            }
            if step == 599 {
                for (pair, queue) in unreceived.iter_mut().enumerate() {
                    queue.drain(..).for_each(|next| expect(next, pair % 3, pair / 3));
                }
            }
        }
        drive(&workers, || {
            sends.iter().chain(receives.iter().map(|it| &it.1)).all(|it| it.outcome().is_some())
        });

        sends.into_iter().for_each(|send| _ = send.wait().unwrap());
        for (tag, receive) in receives {
            let (status, data) = receive.wait().unwrap();
            assert_eq!((status.tag, status.len), (Tag(tag), data.len()), "seed {seed}");
            assert_pattern(tag.into(), &data);
        }
        let ways = ["eager_sends", "gets", "puts", "copies", "declined_transfers"];
        for (count, way) in used.iter_mut().zip(ways) {
            *count += values(&workers[0], &format!("pml_{way}"))[0];
        }
    }
    assert!(used.iter().all(|&count| count > 20), "{used:?}");
}

#[test]
fn a_reply_that_meets_a_full_transport_leaves_with_no_new_traffic() {
    for way in ["get", "put", "copy"] {
        let (net, (keep, controls)) = (network(|_| {}), mpsc::channel());
        let workers = job(2, |_| {
            let (keep, builder) = (keep.clone(), bare().set("rendezvous", way).unwrap());
            faulty(builder, &net, (0, Faults::default()), move |it| keep.send(it).unwrap())
        });
        let receiver = controls.iter().nth(1).unwrap();

        receiver.hold();
        let receive = workers[1].irecv((Rank(0), Tag(0)), vec![0; 100_000]);
        let send = workers[0].isend((Rank(1), Tag(0)), pattern(1, 100_000));
        drive(&workers, || values(&workers[1], "pml_busy")[0] > 100);
        assert!(send.outcome().is_none());

        receiver.release();
        drive(&workers, || send.outcome().is_some() && receive.outcome().is_some());
        send.wait().unwrap();
        assert_pattern(1, &receive.wait().unwrap().1);
    }
}

#[test]
fn a_worker_refuses_to_wait_for_another_workers_request() {
    let net = network(|_| {});
    let workers = job(2, |_| crate::network::plain(bare(), &net));
    let request = workers[0].irecv((Rank(1), Tag(0)), vec![0_u8]);
    assert_eq!(
        workers[1].wait_all(&[request], pml::Deadline::Never),
        Err(pml::Error::ForeignRequest)
    );
}

#[test]
fn a_reply_that_a_finished_receive_owes_leaves_with_no_further_call() {
    const FROM: (Rank, Tag) = (Rank(0), Tag(0));
    const LEN: usize = 100_000;
    let _watchdog = testkit::watchdog();
    let awaited = |handle: &pml::Handle| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(handle.irecv(FROM, vec![0_u8; LEN])).unwrap();
    };
    let ways: [fn(&pml::Handle); 4] = [
        awaited,
        |handle| _ = handle.recv(FROM, &mut vec![0_u8; LEN][..]).unwrap(),
        |handle| _ = handle.recv_vec::<u8>(FROM).unwrap(),
        |handle| {
            handle.send_recv((Rank(1), Tag(0)), "x", FROM, &mut vec![0_u8; LEN][..]).unwrap();
        },
    ];
    for (receive, is_early) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let (net, (keep, controls)) = (network(|_| {}), mpsc::channel());
        let mut workers = job(2, |_| {
            let keep = keep.clone();
            faulty(bare(), &net, (0, Faults::default()), move |it| keep.send(it).unwrap())
        });
        let (receiver, control) =
            (workers.remove(1).into_handle().unwrap(), controls.iter().nth(1).unwrap());

        control.hold();
        let send = workers[0].isend((Rank(1), Tag(0)), pattern(1, LEN));
        if is_early {
            // With the message here and the lock's bias, the receive ends without a wait.
            receiver.probe(FROM, pml::Deadline::Never).unwrap();
            (0..8).for_each(|_| _ = receiver.completions());
        }
        receive(&receiver);
        assert!(!send.test());
        control.release();
        send.wait().unwrap();
    }
}
