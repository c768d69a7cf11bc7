//! The client against scripted managers. Real ones run in the launchers lane.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use testkit::{pattern, watchdog};

use super::*;
use crate::Client;

const FOR_EVER: Duration = Duration::MAX;

/// What the manager does in place of its usual answer.
#[derive(Clone, Copy)]
enum Quirk {
    Says(&'static str),
    Stalls,
    Dies,
}

/// A manager as strict as Slurm's, which reads each request with one call for 1,024 bytes. It
/// shows `quirk` for requests that start with `trigger`, and returns all that it heard.
fn manage(mut socket: UnixStream, trigger: &str, quirk: Quirk) -> Vec<String> {
    let (mut heard, mut store, mut buffer) = (Vec::new(), HashMap::new(), [0; 1024]);
    while let Ok(len @ 1..) = socket.read(&mut buffer) {
        let line = str::from_utf8(&buffer[..len]).unwrap().strip_suffix('\n').unwrap();
        heard.push(line.to_owned());
        let words = line.split(' ').map(|word| word.split_once('=').unwrap());
        let fields: HashMap<_, _> = words.collect();
        let reply = match (line.starts_with(trigger).then_some(quirk), fields["cmd"]) {
            (Some(Quirk::Says(reply)), _) => reply.to_owned(),
            (Some(Quirk::Stalls), _) | (None, "abort") => continue,
            (Some(Quirk::Dies), _) => break,
            (None, "init") => "rc=0 pmi_subversion=2 cmd=response_to_init".to_owned(),
            (None, "get_maxes") => "cmd=maxes keylen_max=64 vallen_max=1024".to_owned(),
            (None, "get_my_kvsname") => "cmd=my_kvsname kvsname=job".to_owned(),
            (None, "get_appnum") => "cmd=appnum appnum=3".to_owned(),
            (None, "put") => {
                assert!(fields["key"].len() < 64);
                assert!(
                    store.insert(fields["key"].to_owned(), fields["value"].to_owned()).is_none()
                );
                "cmd=put_result rc=0 msg=success".to_owned()
            }
            (None, "get") => match store.get(fields["key"]) {
                Some(value) => format!("cmd=get_result value={value} found=TRUE"),
                None => "cmd=get_result rc=1".to_owned(),
            },
            (None, "barrier_in") => "cmd=barrier_out".to_owned(),
            (None, "finalize") => "cmd=finalize_ack".to_owned(),
            (None, other) => panic!("unknown command {other}"),
        };
        let _client_may_be_gone = writeln!(socket, "{reply}");
    }
    heard
}

fn greet(
    size: u32,
    trigger: &'static str,
    quirk: Quirk,
) -> (Result<Pmi1>, JoinHandle<Vec<String>>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let manager = thread::spawn(move || manage(theirs, trigger, quirk));
    (Pmi1::over(ours.into(), Position { rank: size - 1, size }, FOR_EVER), manager)
}

fn join(size: u32) -> (Client, JoinHandle<Vec<String>>) {
    let (pmi, manager) = greet(size, "nothing", Quirk::Dies);
    (Client::new(pmi.unwrap()), manager)
}

fn join_quirky(trigger: &'static str, quirk: Quirk) -> Client {
    Client::new(greet(4, trigger, quirk).0.unwrap())
}

#[test]
fn values_of_any_length_pass_through_short_lines_intact() {
    let _watchdog = watchdog();
    let (mut client, _) = join(u32::MAX);
    let values = [0, 1, 255, 256, 257, 512, 4096, 100_000].map(|len| {
        let (key, value) = (format!("{len:k>40}"), pattern(len as u64, len));
        client.put(&key, &value).unwrap();
        (key, value)
    });
    client.fence().unwrap();
    for (key, value) in values {
        assert_eq!(client.get(client.rank(), &key).unwrap(), value);
    }
}

#[test]
fn a_managers_small_value_limit_is_kept() {
    let _watchdog = watchdog();
    let (pmi, manager) = greet(1, "cmd=get_maxes", Quirk::Says("cmd=maxes vallen_max=9"));
    let mut client = Client::new(pmi.unwrap());
    client.put("key", b"more than eight").unwrap();
    assert_eq!(client.get(0, "key").unwrap(), b"more than eight");
    drop(client);
    let heard = manager.join().unwrap();
    let longest = heard.iter().filter_map(|line| Some(line.split_once("value=")?.1.len())).max();
    assert_eq!(longest, Some(7));
}

#[test]
fn joining_takes_as_many_requests_in_a_job_of_any_size() {
    let _watchdog = watchdog();
    let requests = |size| {
        let (mut client, manager) = join(size);
        client.put("address", &[7; 100]).unwrap();
        client.fence().unwrap();
        client.finalize().unwrap();
        manager.join().unwrap().len()
    };
    assert_eq!(requests(2), requests(1_000_000));
}

#[test]
fn the_appnum_is_the_managers_unless_it_has_none() {
    let _watchdog = watchdog();
    assert_eq!(join(4).0.appnum(), Some(3));
    for reply in ["cmd=appnum rc=0 appnum=-1", "cmd=appnum rc=1"] {
        assert_eq!(join_quirky("cmd=get_appnum", Quirk::Says(reply)).appnum(), None, "{reply}");
    }
}

#[test]
fn misuse_is_an_error_that_harms_nothing() {
    let _watchdog = watchdog();
    let (mut client, _) = join(2);
    for key in ["", "a b", "a=b", "a\nb", "a\\b", "é", &"k".repeat(41)] {
        assert!(matches!(client.put(key, b""), Err(Error::InvalidKey(_))), "{key:?}");
        assert!(matches!(client.get(0, key), Err(Error::InvalidKey(_))), "{key:?}");
    }
    client.put("key", b"first").unwrap();
    assert!(matches!(client.put("key", b"second"), Err(Error::DuplicateKey(_))));
    assert!(matches!(client.get(2, "key"), Err(Error::NoSuchRank { rank: 2, size: 2 })));
    assert!(matches!(client.get(0, "key"), Err(Error::NotFound { rank: 0, .. })));
    assert_eq!(client.get(1, "key").unwrap(), b"first");
}

#[test]
fn a_fence_that_never_opens_times_out_and_says_what_it_waited_for() {
    let _watchdog = watchdog();
    let (socket, _silent_manager) = UnixStream::pair().unwrap();
    let wire = Wire::new(socket.into(), Duration::from_millis(20));
    let position = Position { rank: 0, size: 4 };
    let mut client = Client::new(Pmi1 {
        wire,
        position,
        appnum: None,
        store: "job".into(),
        max_value: MAX_VALUE,
        takes_leaving: false,
    });
    let error = client.fence().unwrap_err().to_string();
    assert_eq!(error, "gave up after 20ms waiting for all 4 ranks to reach the fence");
    // A late answer to the fence must not be taken for the answer to something else.
    assert!(matches!(client.get(1, "key"), Err(Error::Closed(_))));
}

#[test]
fn a_dead_manager_is_an_error_that_says_what_was_waited_for() {
    let _watchdog = watchdog();
    let error = greet(4, "cmd=init", Quirk::Dies).0.unwrap_err().to_string();
    assert!(error.starts_with("lost the process manager while waiting for admission"), "{error}");
    let error = join_quirky("cmd=get ", Quirk::Dies).get(1, "address").unwrap_err().to_string();
    assert!(error.contains("while waiting for rank 1's \"address\""), "{error}");
}

#[test]
fn nonsense_from_the_manager_is_an_error() {
    let _watchdog = watchdog();
    let endless = "x".repeat(100_000).leak();
    let values = ["", "value=", "value=m", "value=z0", "value=zgg", "value=q00", "value=zé"];
    let values = values.map(|value| &*format!("cmd=get_result {value}").leak());
    for reply in values.into_iter().chain(["", "cmd=barrier_out", endless]) {
        let result = join_quirky("cmd=get ", Quirk::Says(reply)).get(0, "key");
        assert!(matches!(result, Err(Error::Protocol { .. })), "{reply:.40}: {result:?}");
    }
    for reply in ["cmd=maxes", "cmd=maxes vallen_max=0", "cmd=maxes vallen_max=-1"] {
        let result = greet(1, "cmd=get_maxes", Quirk::Says(reply)).0;
        assert!(matches!(result, Err(Error::Protocol { .. })), "{reply}");
    }
}

#[test]
fn dropping_finalizes_once_unless_the_thread_is_panicking() {
    let _watchdog = watchdog();
    let finalizations = |leave: fn(Client)| {
        let (client, manager) = join(1);
        let _may_have_panicked = thread::spawn(move || leave(client)).join();
        manager.join().unwrap().iter().filter(|line| *line == "cmd=finalize").count()
    };
    assert_eq!(finalizations(drop), 1);
    assert_eq!(finalizations(|client| client.finalize().unwrap()), 1);
    assert_eq!(finalizations(|_client| panic!("on purpose")), 0);
    assert_eq!(finalizations(|mut client| client.abort(1, "")), 0);
}

#[test]
fn an_abort_is_one_short_line_whatever_its_message() {
    let _watchdog = watchdog();
    let (pmi, manager) = greet(1, "cmd=abort", Quirk::Stalls);
    Client::new(pmi.unwrap()).abort(42, &"a=b c\n".repeat(1000));
    let last = manager.join().unwrap().pop().unwrap();
    assert!(last.starts_with("cmd=abort exitcode=42 message=a%3db%20c%0a"), "{last}");
}
