//! The harness must be able to fail.

use testkit::processes;

#[test]
fn ranks_gather_and_a_dead_one_gives_nothing() {
    processes(3, |me| {
        assert_eq!(me.all_gather(&[me.rank() as u8]), [[0], [1], [2]]);
        if me.rank() == 1 {
            me.die();
        }
        assert_eq!(me.all_gather(b"x"), [&b"x"[..], b"", b"x"]);
    });
}

#[test]
#[should_panic(expected = "rank 1 failed")]
fn a_panic_in_one_rank_fails_the_test_while_another_hangs() {
    processes(2, |me| {
        assert_eq!(me.rank(), 0);
        loop {
            std::thread::park();
        }
    });
}

#[test]
#[should_panic(expected = "rank 0 failed")]
fn a_later_call_runs_too() {
    processes(1, |_| {});
    processes(1, |_| std::process::exit(0));
}
