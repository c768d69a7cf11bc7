//! Several senders share one receiver's budget for unexpected messages.

use pml::{Any, Rank, Request, Tag, Worker};
use testkit::{assert_pattern, pattern};

use crate::network::{bare, drive, job, network, plain};

const BUDGET: usize = 1 << 20;
const LEN: usize = 4096;
/// More than the whole budget holds.
const FLOOD: usize = 2 * BUDGET / LEN;

type Sends<'a> = Vec<Request<&'a Worker, Vec<u8>>>;

fn flood(worker: &Worker) -> Sends<'_> {
    (0..FLOOD as u64).map(|serial| worker.isend((Rank(0), Tag(0)), pattern(serial, LEN))).collect()
}

/// Lets the job come to rest, and returns the bytes of those `sends` that are complete.
fn completed(workers: &[Worker], sends: &Sends<'_>) -> usize {
    let mut rounds = 0..200;
    drive(workers, || rounds.next().is_none());
    LEN * sends.iter().filter(|send| send.outcome().is_some()).count()
}

fn drain(workers: &[Worker], from: u32) {
    for serial in 0..FLOOD as u64 {
        let receive = workers[0].irecv((Rank(from), Any), vec![0; LEN]);
        drive(workers, || receive.outcome().is_some());
        assert_pattern(serial, &receive.wait().unwrap().1);
    }
}

fn job_of(size: u32) -> Vec<Worker> {
    let net = network(|_| {});
    job(size, |_| plain(bare().set("unexpected_limit", &BUDGET.to_string()).unwrap(), &net))
}

#[test]
fn all_senders_together_use_most_of_the_budget_and_no_more() {
    let workers = job_of(9);
    let sends: Sends<'_> = workers[1..].iter().flat_map(flood).collect();
    let held = completed(&workers, &sends);
    assert!((BUDGET * 3 / 4..=BUDGET).contains(&held), "{held}");
    (1..9).for_each(|from| drain(&workers, from));
}

#[test]
fn one_sender_leaves_room_for_another_and_passes_its_loan_on_when_it_is_done() {
    let workers = job_of(33);
    let (share, first) = (BUDGET / 32, flood(&workers[1]));
    assert!(completed(&workers, &first) > 10 * share);
    let second = flood(&workers[2]);
    assert!((2 * share..10 * share).contains(&completed(&workers, &second)));
    drain(&workers, 1);
    assert!(completed(&workers, &second) > 10 * share);
    drain(&workers, 2);
}
