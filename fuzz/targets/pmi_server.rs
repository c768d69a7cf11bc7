//! Requests from two ranks, as the launcher reads them from its sockets, beside an honest third.

#![no_main]

// The launcher is a program, with no library to depend on.
#[allow(dead_code)]
#[path = "../../cli/src/run/pmi_server.rs"]
mod pmi_server;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use fuzz::{Edit, Steps, edited};
use pmi_server::{Event, Server};

const REQUESTS: [&str; 10] = [
    "cmd=init pmi_version=1 pmi_subversion=1\n",
    "cmd=get_maxes\n",
    "cmd=get_my_kvsname\n",
    "cmd=get_appnum\n",
    "cmd=get_universe_size\n",
    "cmd=put kvsname=job key=k value=z00\n",
    "cmd=get kvsname=job key=k\n",
    "cmd=barrier_in\n",
    "cmd=abort exitcode=256 message=a%20b%c3%a9\n",
    "cmd=finalize\n",
];
const HONEST: usize = 2;

#[derive(Debug, Arbitrary)]
enum Step {
    Say {
        request: u8,
        edits: Vec<Edit>,
    },
    /// Part of a line, to pass the limits on lengths.
    Repeat {
        byte: u8,
        times: u8,
    },
    Exit,
    HonestRankEntersBarrier,
}

struct Job {
    server: Server,
    ranks: [UnixStream; 3],
}

impl Job {
    fn new() -> Self {
        let mut server = Server::new(3);
        let ranks = [(); 3].map(|()| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            ours.set_nonblocking(true).and(theirs.set_nonblocking(true)).unwrap();
            server.add(theirs, 0);
            ours
        });
        Self { server, ranks }
    }

    fn say(&mut self, rank: usize, bytes: &[u8]) -> Vec<Event> {
        // This fails once the rank has been cut off.
        let _ = self.ranks[rank].write_all(bytes);
        let events = self.server.serve(rank);
        let is_heard = self.server.sockets().any(|(other, _)| other == rank);
        let violated = events.iter().any(|event| matches!(event, Event::Violation(_)));
        assert!(!(is_heard && violated), "{events:?}");
        events
    }

    fn replies(&mut self, rank: usize) -> String {
        let mut bytes = Vec::new();
        let _would_block = self.ranks[rank].read_to_end(&mut bytes);
        let replies = String::from_utf8(bytes).unwrap();
        for line in replies.split_inclusive('\n') {
            assert!(
                line.starts_with("cmd=") && line.ends_with('\n') && line.len() < 1100,
                "{line}"
            );
        }
        replies
    }
}

libfuzzer_sys::fuzz_target!(|steps: Steps<(bool, Step)>| {
    let (mut job, mut is_waiting, mut exited) = (Job::new(), false, [false; 2]);
    for (rank, step) in steps.0 {
        let rank = usize::from(rank);
        match step {
            Step::Say { request, edits } => {
                let request = REQUESTS[usize::from(request) % REQUESTS.len()];
                job.say(rank, &edited(request.as_bytes(), &edits));
            }
            Step::Repeat { byte, times } => _ = job.say(rank, &vec![byte; 8 * usize::from(times)]),
            Step::Exit if !exited[rank] => {
                exited[rank] = true;
                job.server.exited(rank);
            }
            Step::HonestRankEntersBarrier if !is_waiting => {
                is_waiting = true;
                assert!(job.say(HONEST, b"cmd=barrier_in\n").is_empty());
            }
            _ => {}
        }
        let opened = |replies: &str| replies.lines().any(|line| line == "cmd=barrier_out rc=0");
        let honest = job.replies(HONEST);
        assert!(honest.is_empty() || is_waiting && honest.lines().count() == 1, "{honest}");
        is_waiting &= honest.is_empty();
        for rank in [0, 1] {
            assert!(!opened(&job.replies(rank)) || opened(&honest), "a barrier left a rank out");
        }
    }

    (0..2).filter(|&rank| !exited[rank]).for_each(|rank| job.server.exited(rank));
    assert_eq!(job.replies(HONEST).is_empty(), !is_waiting, "a barrier waits for the dead");
    assert!(job.say(HONEST, b"cmd=put key=own value=z01\ncmd=get key=own\n").is_empty());
    assert!(job.replies(HONEST).ends_with(" value=z01\n"));
});
