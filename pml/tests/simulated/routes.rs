//! Choosing transports, falling back, and striping.

use std::sync::mpsc;

use btl::faulty::Faults;
use btl::local::Config;
use pml::{Builder, Error, Rank, Tag, Worker};
use testkit::{assert_pattern, pattern};

use crate::network::{bare, drive, faulty, job, network, plain, values};

fn transfer(workers: &[Worker], len: usize) -> pml::Result<()> {
    let receive = workers[1].irecv((Rank(0), Tag(0)), vec![0; len]);
    let send = workers[0].isend((Rank(1), Tag(0)), pattern(1, len));
    drive(workers, || send.outcome().is_some() && receive.outcome().is_some());
    send.wait()?;
    assert_pattern(1, &receive.wait()?.1);
    Ok(())
}

#[test]
fn an_unreachable_transport_gives_way_to_the_next_or_to_an_error() {
    for fallback in ["sm", "self"] {
        let net = network(|_| {});
        let workers = job(2, |_| {
            let builder = bare().set("btl", fallback).unwrap();
            faulty(builder, &net, (0, Faults::default()), |control| control.set_unreachable(true))
        });
        match transfer(&workers, 100) {
            Ok(()) => assert_eq!(fallback, "sm"),
            Err(Error::Unreachable { rank, attempts, .. }) => {
                assert_eq!((fallback, rank), ("self", Rank(1)));
                assert!(attempts.contains("local") && attempts.contains("sm is off"), "{attempts}");
            }
            Err(error) => panic!("{error}"),
        }
        assert_eq!(values(&workers[0], "pml_unreachable_paths")[0], 1);
    }
}

#[test]
fn a_path_that_only_the_peer_can_open_is_used_both_ways() {
    let (net, (keep, controls)) = (network(|_| {}), mpsc::channel());
    let workers = job(2, |_| {
        let keep = keep.clone();
        faulty(bare(), &net, (0, Faults::default()), move |control| keep.send(control).unwrap())
    });
    controls.recv().unwrap().set_unreachable(true);
    transfer(&workers, 100_000).unwrap();
}

#[test]
fn bulk_data_is_striped_in_proportion_to_speed() {
    for (rma, counter, rank) in [(true, "local_bytes_got", 1), (false, "local_sends", 0)] {
        let rails = [30_000, 10_000].map(|speed| {
            network(|config| (config.limits.speed, config.rma, config.window) = (speed, rma, 1_000))
        });
        let workers = job(2, |_| rails.iter().fold(bare(), plain));
        // The first long message is what brings the second rail up.
        transfer(&workers, 1 << 20).unwrap();
        let before = workers[rank].snapshot().unwrap();
        transfer(&workers, 8 << 20).unwrap();
        let during = workers[rank].snapshot().unwrap().since(&before);
        let [_, fast, slow] = during.get(counter).unwrap().values[..] else { panic!("two rails") };
        assert!((2.8..3.2).contains(&(fast as f64 / slow as f64)), "{fast} and {slow}");
    }
}

#[test]
fn addresses_that_do_not_belong_are_refused() {
    let open = |rank| bare().open(Rank(rank), 2).unwrap();
    let (first, second) = (open(0).address().to_vec(), open(1).address().to_vec());
    for (addresses, complaint) in [
        (vec![first.clone()], "1 addresses were given for 2 ranks"),
        (vec![second.clone(), first.clone()], "rank 0: its address is that of rank 1 of 2"),
        (vec![first.clone(), vec![7; 64]], "rank 1: its address is not from this version"),
        (vec![first.clone(), second[..9].to_vec()], "rank 1: its address is damaged"),
    ] {
        let error = open(0).connect(addresses).unwrap_err().to_string();
        assert!(error.starts_with(complaint), "{error}");
    }
    assert!(matches!(bare().open(Rank(2), 2), Err(Error::InvalidRank { .. })));

    let lost = open(0).connect_with(|_| Err(std::io::Error::other("no entry"))).unwrap();
    assert!(lost.send((Rank(1), Tag(0)), "").unwrap_err().to_string().contains("no entry"));
}

#[test]
fn a_backlog_goes_in_the_longer_pieces_if_the_transport_has_any() {
    const LEN: usize = 64 << 10;
    let packets = |bulk_fragment| {
        let net = network(|config| {
            let limits = &mut config.limits;
            (limits.max_message, limits.eager) = (8 << 10, LEN);
            (limits.fragment, limits.bulk_fragment) = (1 << 10, bulk_fragment);
        });
        let workers = job(2, |_| plain(bare(), &net));
        // The way to oneself has no longer pieces, whatever the network has.
        for to in [0, 1] {
            let send = |seed| workers[0].isend((Rank(to), Tag(0)), pattern(seed, LEN));
            let receive = |_| workers[to as usize].irecv((Rank(0), Tag(0)), vec![0; LEN]);
            let (sends, receives) = ([0, 1, 2].map(send), [0, 1, 2].map(receive));
            drive(&workers, || sends.iter().chain(&receives).all(|it| it.outcome().is_some()));
            (0..).zip(receives).for_each(|(seed, it)| assert_pattern(seed, &it.wait().unwrap().1));
        }
        values(&workers[0], "local_sends")[1]
    };
    let (short, long) = (packets(0), packets(4 << 10));
    assert!(short >= 3 * 64 && long < short * 2 / 3, "{short} and {long}");
}

#[test]
fn sends_with_a_backlog_behind_them_take_the_rendezvous_if_the_transport_asks_for_that() {
    const LIMIT: usize = 2 << 10;
    let offers = |bulk_eager, len, at_once: usize, builder: fn() -> Builder| {
        let net = network(|config| limit_runs(config, bulk_eager));
        let workers = job(2, |_| plain(builder(), &net));
        transfer(&workers, 8).unwrap();
        for seeds in [0, 1, 2, 3, 4, 5].chunks(at_once) {
            let receive = |_| workers[1].irecv((Rank(0), Tag(0)), vec![0; len]);
            let send = |&seed| workers[0].isend((Rank(1), Tag(0)), pattern(seed, len));
            let receives: Vec<_> = seeds.iter().map(receive).collect();
            let sends: Vec<_> = seeds.iter().map(send).collect();
            drive(&workers, || sends.iter().chain(&receives).all(|it| it.outcome().is_some()));
            for (&seed, receive) in seeds.iter().zip(receives) {
                assert_pattern(seed, &receive.wait().unwrap().1);
            }
        }
        let offers = values(&workers[0], "pml_bulk_offers")[0];
        assert_eq!(values(&workers[1], "pml_gets")[0], offers);
        offers
    };
    // The first of each lot fills the transport, and the last has nothing behind it.
    assert_eq!([1, 2, 3, 6].map(|at_once| offers(LIMIT, LIMIT + 1, at_once, bare)), [0, 0, 2, 4]);
    assert_eq!(offers(LIMIT, LIMIT, 6, bare), 0);
    assert_eq!(offers(0, LIMIT + 1, 6, bare), 0);
    assert_eq!(offers(LIMIT, LIMIT + 1, 6, || bare().set("eager_limit", "8k").unwrap()), 0);
}

#[test]
fn a_backlog_does_not_make_sends_wait_for_their_receives() {
    let net = network(|config| limit_runs(config, 1 << 10));
    let workers = job(2, |_| plain(bare(), &net));
    transfer(&workers, 8).unwrap();
    let send = |seed| workers[0].isend((Rank(1), Tag(0)), pattern(seed, 4 << 10));
    let sends: Vec<_> = (0..6).map(send).collect();
    drive(&workers, || sends.iter().all(|it| it.outcome().is_some()));
    assert_eq!(values(&workers[0], "pml_bulk_offers")[0], 4);
    (0..6)
        .for_each(|seed| assert_pattern(seed, &workers[1].recv_vec((Rank(0), Tag(0))).unwrap().1));
}

#[test]
fn runs_go_eagerly_again_once_a_buffer_cannot_be_exposed() {
    let net = network(|config| {
        limit_runs(config, 1 << 10);
        config.rma = false;
    });
    let workers = job(2, |_| plain(bare(), &net));
    transfer(&workers, 8).unwrap();
    run_of_six(&workers);
    assert_eq!(values(&workers[0], "pml_bulk_offers")[0], 1);
}

#[test]
fn runs_go_eagerly_again_once_the_receiver_declines_a_get() {
    let net = network(|config| limit_runs(config, 1 << 10));
    let mut faults = Faults::default();
    faults.decline_get = 1.0;
    let workers = job(2, |_| faulty(bare(), &net, (1, faults), drop));
    transfer(&workers, 8).unwrap();
    // The third RTS leaves before the first refusal has come back.
    for _ in 0..2 {
        run_of_six(&workers);
        assert_eq!(values(&workers[0], "pml_bulk_offers")[0], 3);
    }
}

fn limit_runs(Config { limits, window, .. }: &mut Config, bulk_eager: usize) {
    *window = 2;
    (limits.fragment, limits.eager, limits.bulk_eager) = (1 << 10, 8 << 10, bulk_eager);
}

fn run_of_six(workers: &[Worker]) {
    let sends = [(); 6].map(|()| workers[0].isend((Rank(1), Tag(0)), pattern(1, 4 << 10)));
    let receives = [(); 6].map(|()| workers[1].irecv((Rank(0), Tag(0)), vec![0; 4 << 10]));
    drive(workers, || sends.iter().chain(&receives).all(|it| it.outcome().is_some()));
    receives.into_iter().for_each(|it| assert_pattern(1, &it.wait().unwrap().1));
}
