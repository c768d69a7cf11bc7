//! The launcher names the rank that failed first, however quickly the others fail because of it.

use std::process::exit;
use std::sync::OnceLock;
use std::thread::{self, sleep};
use std::time::Duration;

use pml::{Any, Convert, ConvertError, Handle, Pack, Rank, Tag, Worker};

use crate::support::{Finished, as_ranks};

const VICTIM: Rank = Rank(1);
/// Long enough for every other rank to fail and exit, on any but a very busy machine.
const A_WHILE: Duration = Duration::from_millis(200);
const SIX: &str = "ulimit -c 0; tagwire run -n 6 --grace 1000";

/// The ways in which programs react to the loss of a rank. Each survivor takes another.
fn react(worker: Worker) -> ! {
    match worker.rank().0 {
        0 => worker.abort(58, "lost a rank"),
        2 => exit(58),
        3 => drop(worker),
        4 => std::process::abort(),
        _ => panic!("lost a rank"),
    }
    exit(58)
}

/// A job in which the victim comes to `end` while all other ranks wait for its message.
fn with_victim(launch: &str, end: impl FnOnce(Worker)) -> Finished {
    as_ranks(launch, || {
        let worker = Worker::join().unwrap();
        if worker.rank() == VICTIM {
            for _ in 1..worker.size() {
                worker.recv((Any, Tag(0)), &mut [0_u8]).unwrap();
            }
            return end(worker);
        }
        let _ = worker.send((VICTIM, Tag(0)), &[0_u8]);
        worker.recv((VICTIM, Tag(1)), &mut [0_u8]).unwrap_err();
        react(worker)
    })
}

#[track_caller]
fn expect_first(job: Finished, status: i32, note: &str) -> Finished {
    let first = job.stderr.lines().find(|line| line.starts_with("tagwire: "));
    assert!(first.is_some_and(|line| line.starts_with(&format!("tagwire: {note}"))), "{job:#?}");
    job.expect(status, "")
}

fn die_of(signal: i32) {
    // SAFETY: no handler is installed, and the process ends here.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

#[test]
fn a_segmentation_fault() {
    let job = with_victim(SIX, |_worker| die_of(libc::SIGSEGV));
    expect_first(job, 139, "rank 1 was killed by signal 11");
}

#[test]
fn a_kill_with_much_memory_to_free() {
    let job = with_victim(SIX, |_worker| {
        let _memory = std::hint::black_box(vec![1_u8; 64 << 20]);
        die_of(libc::SIGKILL);
    });
    expect_first(job, 137, "rank 1 was killed by signal 9");
}

#[test]
fn an_exit_with_a_status() {
    expect_first(with_victim(SIX, |_worker| exit(3)), 3, "rank 1 exited with status 3");
}

#[test]
fn an_exit_with_0_that_did_not_finalize() {
    expect_first(with_victim(SIX, |_worker| exit(0)), 1, "rank 1 exited without calling");
}

/// Keeps a stack from unwinding for so long.
struct SlowDrop(Duration);

impl Drop for SlowDrop {
    fn drop(&mut self) {
        sleep(self.0);
    }
}

fn panic_slowly(worker: Worker, time: Duration) {
    let _dropped_in_this_order = (worker, SlowDrop(time));
    panic!("a bug");
}

#[test]
fn a_panic_that_unwinds_slowly() {
    let job = with_victim(SIX, |worker| panic_slowly(worker, A_WHILE));
    expect_first(job, 101, "rank 1 exited with status 101");
}

#[test]
fn a_panic_that_never_finishes_unwinding() {
    let launch = "ulimit -c 0; tagwire run -n 6 --grace 0";
    let job = with_victim(launch, |worker| panic_slowly(worker, Duration::MAX));
    expect_first(job, 101, "rank 1 panicked");
}

#[test]
fn an_error_that_is_printed_after_the_worker_was_dropped() {
    let job = with_victim(SIX, |worker| {
        drop(worker);
        sleep(A_WHILE);
        eprintln!("no such file");
        exit(3);
    });
    expect_first(job, 3, "rank 1 exited with status 3").expect(3, "no such file");
}

#[test]
fn a_rank_that_dropped_its_worker_and_lives_on_is_not_the_cause() {
    let job = with_victim("tagwire run -n 2 --grace 0", |worker| {
        drop(worker);
        sleep(Duration::MAX);
    });
    expect_first(job, 58, "rank 0 aborted the job with status 58: lost a rank");
}

#[test]
fn a_crash_under_a_wrapper_that_is_slow_to_pass_it_on() {
    let wrapper = r#"sh -c '"$@"; status=$?; [ $PMI_RANK = 1 ] && sleep 0.2; exit $status' sh"#;
    let job = with_victim(&format!("{SIX} {wrapper}"), |_worker| die_of(libc::SIGSEGV));
    expect_first(job, 139, "rank 1 exited with status 139");
}

#[test]
fn the_first_failure_is_the_status_of_a_job_that_keeps_going() {
    let launch = "ulimit -c 0; tagwire run -n 6 --grace 1000 --keep-going";
    with_victim(launch, |worker| panic_slowly(worker, A_WHILE)).expect(101, "rank 1 exited with");
}

static HANDLE: OnceLock<Handle> = OnceLock::new();

fn abort() {
    HANDLE.get().unwrap().abort(42, "out of time");
}

/// Calls a function while it is being sent, and so while the worker's lock is held.
struct Interruption(fn());

impl Pack for Interruption {
    fn packed_len(&self) -> usize {
        1
    }

    fn pack(&self, _: usize, _: &mut [u8]) -> Result<(), ConvertError> {
        self.0();
        unreachable!("the interruption ends the process")
    }
}

fn expect_abort_from(interruption: fn()) {
    let job = with_victim(SIX, |worker| {
        let handle = HANDLE.get_or_init(|| worker.into_handle().unwrap());
        let _ = handle.send((Rank(0), Tag(2)), &Convert(Interruption(interruption)));
    });
    expect_first(job, 42, "rank 1 aborted the job with status 42: out of time");
}

#[test]
fn an_abort_from_a_signal_handler_that_interrupts_the_worker() {
    extern "C" fn handler(_: i32) {
        abort();
    }
    // SAFETY: the handler runs at once, on this thread, and `abort` may be called from one.
    expect_abort_from(|| unsafe {
        libc::signal(libc::SIGALRM, handler as extern "C" fn(i32) as libc::sighandler_t);
        libc::raise(libc::SIGALRM);
    });
}

#[test]
fn an_abort_while_another_thread_holds_the_lock() {
    expect_abort_from(|| thread::spawn(abort).join().unwrap());
}
