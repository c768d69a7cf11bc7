//! A process manager's replies, as the PMI-1 client reads them from a socket.

#![no_main]

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use fuzz::{Edit, edited};
use pmi::{Client, Error};

#[derive(Debug, Arbitrary)]
enum Input {
    /// Each call is answered as usual, but for the edits.
    Script { greeting: [Option<Edit>; 4], calls: Vec<(Call, Vec<Edit>)> },
    /// What one client puts under this limit on a value's length, another gets.
    RoundTrip { limit: u16, value: Vec<u8> },
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Call {
    Put,
    Fence,
    Get,
    GetMissing,
}

impl Call {
    fn reply(self) -> &'static str {
        match self {
            Self::Put => "cmd=put_result rc=0 msg=success\n",
            Self::Fence => "cmd=barrier_out\n",
            Self::Get => "cmd=get_result rc=0 value=m01\ncmd=get_result value=zfe found=TRUE\n",
            Self::GetMissing => "cmd=get_result rc=-1 msg=key_not_found\n",
        }
    }
}

fn greeting(limit: u16) -> [String; 4] {
    [
        "cmd=response_to_init pmi_version=1 rc=0\n".to_owned(),
        format!("cmd=maxes keylen_max=64 vallen_max={limit}\n"),
        "cmd=my_kvsname kvsname=job\n".to_owned(),
        "cmd=appnum appnum=0\n".to_owned(),
    ]
}

/// Lends `work` a client whose manager says `script` and hangs up, and returns its requests.
fn converse(script: &[u8], work: impl FnOnce(pmi::Result<Client>)) -> String {
    let (mut manager, theirs) = UnixStream::pair().unwrap();
    manager.write_all(script).unwrap();
    manager.shutdown(Shutdown::Write).unwrap();
    work(pmi::fuzzing::client(theirs.into()));
    let mut requests = Vec::new();
    // A client that leaves replies unread resets the connection, after its last request.
    let _ = manager.read_to_end(&mut requests);
    let requests = String::from_utf8(requests).unwrap();
    for line in requests.split_inclusive('\n') {
        let is_words = line.split(' ').all(|word| word.contains('='));
        assert!(line.starts_with("cmd=") && line.ends_with('\n') && is_words, "{line:?}");
    }
    requests
}

fn follow(edits: &[Option<Edit>], calls: &[(Call, Vec<Edit>)]) {
    let hello = greeting(1024).into_iter().zip(edits);
    let hello = hello.map(|(line, edit)| edited(line.as_bytes(), edit.as_slice()));
    let replies = calls.iter().map(|(call, edits)| edited(call.reply().as_bytes(), edits));
    let script = hello.chain(replies).collect::<Vec<_>>().concat();
    converse(&script, |client| {
        let mut is_honest = edits.iter().all(Option::is_none);
        let Ok(mut client) = client else { return assert!(!is_honest) };
        let mut is_over = false;
        for (number, (call, edits)) in calls.iter().enumerate() {
            is_honest &= edits.is_empty();
            let outcome = match call {
                Call::Put => client.put(&number.to_string(), b"x").map(|()| Vec::new()),
                Call::Fence => client.fence().map(|()| Vec::new()),
                Call::Get | Call::GetMissing => client.get(1, "key"),
            };
            assert_eq!(is_over, matches!(outcome, Err(Error::Closed { .. })), "{outcome:?}");
            match (call, outcome) {
                (Call::Get, Ok(value)) if is_honest => assert_eq!(value, [0x01, 0xfe]),
                (Call::GetMissing, outcome) if is_honest => {
                    assert!(matches!(outcome, Err(Error::NotFound { .. })), "{outcome:?}");
                }
                (_, Ok(value)) => assert!(2 * value.len() <= script.len()),
                (_, Err(error)) => {
                    assert!(!is_honest, "{error}");
                    is_over = !matches!(error, Error::NotFound { .. } | Error::Refused { .. });
                }
            }
        }
    });
}

fn round_trip(limit: u16, value: &[u8]) {
    let hello = greeting(limit).concat();
    let script = hello.clone() + &Call::Put.reply().repeat(value.len() + 1);
    let requests = converse(script.as_bytes(), |client| match client {
        Ok(mut client) => client.put("key", value).unwrap(),
        Err(error) => assert!(limit < 4, "{error}"),
    });
    let pieces = requests.lines().filter_map(|line| Some(line.split_once(" value=")?.1));
    let replies = pieces.map(|piece| {
        assert!(piece.len() < limit.into());
        format!("cmd=get_result value={piece}\n")
    });
    converse((hello + &replies.collect::<String>()).as_bytes(), |client| {
        assert!(client.is_err() || client.unwrap().get(1, "key").unwrap() == value);
    });
}

/// Nobody reads the requests meanwhile, so they must fit the socket's buffer.
const MOST_REQUESTS: usize = 40;

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Script { greeting, mut calls } => {
        calls.truncate(MOST_REQUESTS);
        follow(&greeting, &calls);
    }
    Input::RoundTrip { limit, mut value } => {
        value.truncate(MOST_REQUESTS * usize::from(limit / 4).max(1));
        round_trip(limit, &value);
    }
});
