//! Ranks that join the job, and exit with 0 without having left it.

use std::process::exit;
use std::time::Duration;

use pmi::{Client, Config};
use pml::Worker;

use crate::support::{Finished, as_ranks, finish, tagwire_run};

const NOTE: &str = "tagwire: rank 1 exited without calling MPI_Finalize or closing its worker\n";

/// Rank 1 exits early, and the others wait for ever for something that no launcher knows of.
fn early_exit(launch: &str) -> Finished {
    as_ranks(launch, || {
        let mut job = Client::from_env(&Config::default()).unwrap().unwrap();
        job.fence().unwrap();
        if job.rank() == 1 {
            exit(0);
        }
        std::thread::sleep(Duration::MAX);
    })
}

#[test]
fn an_early_exit_fails_the_job_and_is_named() {
    assert_eq!(early_exit("tagwire run -n 3 --grace 1000").expect(1, "").stderr, NOTE);
}

#[test]
fn no_wrapper_hides_an_early_exit() {
    for wrapper in [r#""$@"; true"#, r#""$@"; "$@""#, r#""$@"; sleep 1000"#] {
        early_exit(&format!("tagwire run -n 3 --grace 0 sh -c '{wrapper}' sh")).expect(1, NOTE);
    }
}

#[test]
fn with_keep_going_the_others_finish_after_an_early_exit() {
    let job = as_ranks("tagwire run -n 3 --keep-going", || {
        let mut job = Client::from_env(&Config::default()).unwrap().unwrap();
        if job.rank() == 1 {
            exit(0);
        }
        job.fence().unwrap_err();
        eprintln!("finished");
    });
    assert_eq!(job.expect(1, NOTE).stderr.matches("finished").count(), 2);
}

#[test]
fn ranks_that_never_join_have_nothing_to_finalize() {
    assert_eq!(finish(tagwire_run("-n 2").arg("true")).expect(0, "").stderr, "");
}

#[test]
fn closing_or_dropping_a_worker_or_its_last_handle_finalizes() {
    let job = as_ranks("tagwire run -n 4", || {
        let worker = Worker::join().unwrap();
        match worker.rank().0 {
            0 => worker.close().unwrap(),
            1 => drop(worker),
            2 => drop(worker.into_handle().unwrap()),
            _ => {
                let handle = worker.into_handle().unwrap();
                handle.clone().close().unwrap();
                exit(0);
            }
        }
    });
    assert_eq!(job.expect(0, "").stderr, "");
}
