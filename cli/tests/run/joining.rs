//! The `pmi` crate against the launcher.

use std::process::exit;

use pmi::{Client, Config, Error};
use testkit::{assert_pattern, pattern};

use crate::support::{Finished, as_ranks, finish, script};

fn job(launch: &str, rank: impl FnOnce(Client)) -> Finished {
    as_ranks(launch, || rank(Client::from_env(&Config::default()).unwrap().unwrap()))
}

fn report(error: &Error) {
    eprintln!("{error}");
}

#[test]
fn two_hundred_ranks_exchange_four_kibibytes_under_a_limit_of_1024_descriptors() {
    let job = job("ulimit -n 1024; tagwire run -n 200", |mut job| {
        for round in ["first", "second"] {
            job.put(round, &pattern(job.rank().into(), 4096)).unwrap();
            job.fence().unwrap();
            let next = (job.rank() + 1) % job.size();
            let value = job.get(next, round).unwrap();
            assert_eq!(value.len(), 4096);
            assert_pattern(next.into(), &value);
        }
        assert!(matches!(job.get(0, "third"), Err(Error::NotFound { .. })));
        eprintln!("checked");
        job.finalize().unwrap();
    });
    assert_eq!(job.expect(0, "").stderr, "checked\n".repeat(200));
}

#[test]
fn a_barrier_that_a_dead_rank_cannot_enter_fails_and_its_values_stay_readable() {
    let job = job("tagwire run -n 4 --keep-going", |mut job| {
        job.put("key", b"value").unwrap();
        job.fence().unwrap();
        if job.rank() == 2 {
            exit(9);
        }
        report(&job.fence().unwrap_err());
        report(&job.fence().unwrap_err());
        assert_eq!(job.get(2, "key").unwrap(), b"value");
    });
    let job = job.expect(9, "all 4 ranks to reach the fence: rank 2 exited without reaching it");
    assert_eq!(job.stderr.matches("rank 2 exited without").count(), 6);
    assert_eq!(job.stderr.lines().count(), 7, "{job:?}");
}

#[test]
fn a_rank_that_succeeds_without_joining_fails_the_others_fence() {
    let launch = r#"tagwire run -n 2 sh -c '[ $PMI_RANK = 1 ] || exec "$@"' sh"#;
    job(launch, |mut job| report(&job.fence().unwrap_err())).expect(0, "rank 1 exited without");
}

#[test]
fn an_abort_ends_even_a_keep_going_job_with_its_status_and_message() {
    let job = job("tagwire run -n 3 --keep-going", |mut job| {
        if job.rank() == 1 {
            job.abort(42, "50% of x=é is gone");
        } else {
            std::thread::sleep(std::time::Duration::MAX);
        }
    });
    job.expect(42, "tagwire: rank 1 aborted the job with status 42: 50% of x=é is gone\n");
}

#[test]
fn a_process_joins_once() {
    let job = job("tagwire run -n 1", |mut job| {
        report(&Client::from_env(&Config::default()).unwrap_err());
        job.fence().unwrap();
    });
    job.expect(0, "a process can join its job only once");
}

#[test]
fn the_launcher_is_known_through_a_wrapper_that_runs_two_programs() {
    let launch = r#"tagwire run -n 2 sh -c 'export LAUNCHER=$PPID; "$@" && "$@" && true' sh"#;
    let job = job(launch, |mut job| {
        assert_eq!(job.launcher_pid(), std::env::var("LAUNCHER").unwrap().parse().ok());
        job.fence().unwrap();
        eprintln!("{}", job.protocol());
    });
    assert_eq!(job.expect(0, "").stderr, "PMI-1\n".repeat(4));
}

#[test]
fn a_rank_that_sends_nonsense_is_disconnected_and_the_launcher_carries_on() {
    for nonsense in ["echo cmd=spawn", "head -c 5000 /dev/zero", "printf '\\377\\n'"] {
        let text = format!("exec bash -c \"{nonsense} >&$PMI_FD; cat <&$PMI_FD; exit 3\"");
        finish(&mut script("-n 1", &text)).expect(3, "tagwire: rank 0 sent a PMI request that");
    }
}
