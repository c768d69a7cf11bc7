//! A rank that is restarted under its old number is heard, or is told that it was not.

use std::io::ErrorKind;

use pml::{Deadline, Error, Rank, Tag, Worker};
use testkit::{assert_pattern, pattern};

use crate::stack::{Stack, counter};

const SERVER: (Rank, Tag) = (Rank(0), Tag(0));
const CLIENT: (Rank, Tag) = (Rank(1), Tag(0));

/// A server that has no directory, and a way to start a life of its client.
fn server(stack: &Stack) -> (Worker, impl Fn(&Stack) -> Worker + use<>) {
    let server = stack.builder().open(SERVER.0, 3).unwrap();
    let address = server.address().to_vec();
    let start = move |stack: &Stack| {
        let (client, address) = (stack.builder().open(CLIENT.0, 3).unwrap(), address.clone());
        client.connect_with(move |_| Ok(address.clone())).unwrap()
    };
    (server.connect_with(|_| Err(ErrorKind::NotFound.into())).unwrap(), start)
}

/// The next message of the client, whose earlier lives end the receives that wait meanwhile.
fn next_message(server: &Worker) -> Vec<u8> {
    loop {
        if let Ok((_, bytes)) = server.recv_vec(CLIENT) {
            return bytes;
        }
    }
}

#[test]
fn every_life_is_heard_on_shared_memory_whenever_the_server_polls() {
    let (_watchdog, stack) = (testkit::watchdog(), Stack::new("sm"));
    for lives_between_polls in [1, 3] {
        let (server, start) = server(&stack);
        for first in (0..6).step_by(lives_between_polls) {
            let lives = first..first + lives_between_polls as u64;
            for life in lives.clone() {
                let client = start(&stack);
                client.send(SERVER, &pattern(life, 100)).and(client.close()).unwrap();
            }
            lives.for_each(|life| assert_pattern(life, &next_message(&server)));
        }
    }
}

#[test]
fn a_server_with_no_directory_answers_before_its_receive_returns() {
    let (_watchdog, stack) = (testkit::watchdog(), Stack::new("sm"));
    let (server, start) = server(&stack);
    let client = start(&stack);
    let send = client.isend(SERVER, pattern(1, 1 << 20));
    let receiver = std::thread::spawn(move || {
        while server.probe(CLIENT, Deadline::Now).is_err() {}
        (server.recv_vec(CLIENT).unwrap().1, server)
    });
    // The server makes no further call while this waits.
    send.wait().unwrap();
    assert_pattern(1, &receiver.join().unwrap().0);
}

#[test]
fn a_new_life_gets_replies_and_none_of_the_old_ones_business() {
    let (_watchdog, stack) = (testkit::watchdog(), Stack::new("sm"));
    let (server, start) = server(&stack);
    let old = start(&stack);
    let offer = old.isend((SERVER.0, Tag(1)), pattern(1, 1 << 20));
    old.send(SERVER, "old").unwrap();
    assert_eq!(next_message(&server), b"old");
    server.disconnect(CLIENT.0).unwrap();
    offer.wait().unwrap_err();
    drop(old);

    let new = start(&stack);
    new.send(SERVER, "new").unwrap();
    assert_eq!(next_message(&server), b"new");
    let error = server.recv_vec::<u8>((CLIENT.0, Tag(1))).unwrap_err();
    assert!(matches!(error, Error::PeerFailed { .. }), "{error}");
    server.send(CLIENT, "a reply").unwrap();
    assert_eq!(new.recv_vec::<u8>(SERVER).unwrap().1, b"a reply");
    new.close().unwrap();
}

#[test]
#[cfg(feature = "usnic")]
fn a_life_that_comes_over_udp_is_heard_or_told() {
    let _watchdog = testkit::watchdog();
    let on = |transports| Stack::new(transports).with("if_include", "127.0.0.1");
    for transports in [["sm", "usnic"], ["usnic", "usnic"], ["usnic", "sm"]] {
        let (server, start) = server(&on("sm,usnic"));
        for (life, transport) in (0..).zip(transports) {
            let client = start(&on(transport));
            if client.send(SERVER, &pattern(life, 100)).and(client.close()).is_ok() {
                assert_pattern(life, &next_message(&server));
            } else {
                assert_eq!((life, transports), (1, ["usnic", "usnic"]));
            }
            while counter(&server, "pml_connections") > 0 {
                let _ = server.probe(SERVER, Deadline::Now);
            }
        }
    }
}
