//! The fault wrapper injects what it is asked to, and obeys its control.

use std::task::Poll;

use btl::faulty::{Faults, Faulty};
use btl::local::Local;
use btl::{Access, Armed, Btl, Event, Inspect, Kind, Outcome, Peer, Region, Rma, SendError, Token};

use crate::{connect, network, one_of};

fn pair(seed: u64, faults: Faults) -> (Faulty<Local>, Local) {
    let network = network(|_| ());
    let [zero, one] = [0, 1].map(|me| network.open(one_of(2, me)).unwrap());
    (Faulty::new(zero, seed, faults), one)
}

/// Uses every operation. Returns the order of completions, and which faults were counted.
fn exercise(seed: u64, faults: Faults) -> (Vec<u64>, Vec<&'static str>) {
    const ROUNDS: usize = 40;
    let (mut source, mut target) = ([1; ROUNDS], [0; ROUNDS]);
    let [source, target] = [&mut source, &mut target].map(|b| Region::host(b.as_mut_ptr(), ROUNDS));
    let (mut zero, mut one) = pair(seed, faults);
    connect(&mut zero, &mut one);
    // SAFETY: the arrays outlive the endpoints, and only transfers touch them.
    let (_, key) = unsafe { one.expose(Peer(0), source, Access::Get) }.unwrap();
    for round in 0..ROUNDS {
        let _ = zero.send(Peer(1), Kind(0), &[], &[]);
        one.poll();
        let (byte, token) = (target.part(round, 1).unwrap(), Token(round as u64));
        // SAFETY: as above; each get has a byte of its own.
        let _ = unsafe { zero.get(Peer(1), &key, 0, byte, token) };
        // SAFETY: as above. The key allows no put, so one that gets past the faults is declined.
        let _ = unsafe { zero.put(Peer(1), &key, 0, source, token) };
        // SAFETY: as above.
        if let Ok((exposure, _)) = unsafe { zero.expose(Peer(1), source, Access::Get) } {
            while zero.withdraw(exposure, Outcome::Released).is_pending() {
                assert_eq!(zero.arm(), Armed::Ready);
            }
        }
    }
    let mut order = Vec::new();
    for _ in 0..100 {
        zero.poll();
        order.extend(std::iter::from_fn(|| zero.completed()).map(|done| done.token.0));
    }
    while zero.close() == Poll::Pending {}
    let counted = zero.counters().into_iter().filter(|reading| reading.value > 0);
    (order, counted.filter_map(|reading| reading.name.strip_prefix("injected_")).collect())
}

#[test]
fn each_probability_turns_on_its_own_fault() {
    let only = |set: fn(&mut Faults) -> &mut f64| {
        let mut faults = Faults::default();
        *set(&mut faults) = 1.0;
        exercise(0, faults).1
    };
    assert_eq!(exercise(0, Faults::default()), ((0..40).collect(), vec![]));
    assert_eq!(only(|faults| &mut faults.busy), ["busy"]);
    assert_eq!(only(|faults| &mut faults.lull), ["lulls"]);
    assert_eq!(only(|faults| &mut faults.slow_close), ["pending"]);
    assert_eq!(only(|faults| &mut faults.decline_expose), ["declines"]);
    assert_eq!(only(|faults| &mut faults.decline_get), ["declines"]);
    assert_eq!(only(|faults| &mut faults.decline_put), ["declines"]);
    assert_eq!(only(|faults| &mut faults.fail_transfer), ["failures"]);
    assert_eq!(only(|faults| &mut faults.late_transfer), ["delays"]);
    assert_eq!(only(|faults| &mut faults.slow_withdrawal), ["pending"]);
}

#[test]
fn a_seed_gives_the_same_disorder_every_time() {
    let run = |seed| exercise(seed, Faults::all(0.3));
    assert!(!run(1).0.is_sorted());
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_held_transport_is_busy_until_released() {
    let (mut zero, mut one) = pair(0, Faults::default());
    connect(&mut zero, &mut one);
    let control = zero.control();
    control.clone().hold();
    assert_eq!(zero.send(Peer(1), Kind(0), &[], &[]), Err(SendError::Busy));
    assert_eq!(zero.send(Peer(1), Kind(0), &[], &[0; 1 << 16]), Err(SendError::TooLong));
    assert!(matches!(zero.arm(), Armed::Until(_)));
    control.release();
    assert_eq!([zero.arm(), zero.arm()], [Armed::Ready, Armed::Idle]);
    assert_eq!(zero.send(Peer(1), Kind(9), &[], &[]), Ok(()));
    assert!(matches!(one.poll(), Some(Event::Message { kind: Kind(9), .. })));
}

#[test]
fn an_unreachable_transport_connects_only_once_it_is_reachable() {
    let (mut zero, mut one) = pair(0, Faults::default());
    zero.control().set_unreachable(true);
    zero.connect(Peer(1), one.address()).unwrap();
    assert_eq!(zero.arm(), Armed::Ready);
    assert!(matches!(zero.poll(), Some(Event::Unreachable { peer: Peer(1), .. })));
    assert!(zero.poll().is_none() && one.poll().is_none());
    zero.control().set_unreachable(false);
    connect(&mut zero, &mut one);
}

#[test]
fn a_peer_that_connected_first_is_not_made_unreachable() {
    let (mut zero, mut one) = pair(0, Faults::default());
    zero.control().set_unreachable(true);
    one.connect(Peer(0), zero.address()).unwrap();
    zero.connect(Peer(1), one.address()).unwrap();
    assert!(matches!(zero.poll(), Some(Event::Connected { .. })));
    assert!(zero.poll().is_none());
}
