//! Standard input, output and error.

use rustix::process::Signal;

use crate::support::{Running, finish, script, shell};

#[test]
fn lines_stay_whole_however_they_are_written() {
    let text = "for i in $(seq 300); do printf $PMI_RANK; printf $PMI_RANK; echo $PMI_RANK; done";
    let job = finish(&mut script("-n 4", text)).expect(0, "");
    let expected = ["000", "111", "222", "333"].map(|line| [line; 300]);
    assert_eq!(job.sorted_lines(), expected.as_flattened());
}

#[test]
fn the_streams_stay_apart_and_an_unfinished_line_is_not_lost() {
    let job = finish(&mut script("-n 1", "head -c 3000000 /dev/zero; printf err >&2"));
    assert_eq!((job.stdout.len(), job.stderr.as_str()), (3_000_000, "err"));
}

#[test]
fn text_without_a_line_end_arrives_while_its_rank_runs() {
    for rank in ["printf ..; exec sleep 1000", "while printf .; do sleep 0.05; done"] {
        let mut job = Running::start(&mut script("-n 1", rank));
        job.expect_text("..");
        job.signal(Signal::TERM);
        assert_eq!(job.wait(), Some(143));
    }
}

#[test]
fn a_line_that_stdio_has_cut_waits_for_its_end() {
    // One write of 4,096 bytes, which ends within a line. Rank 1's text is due after it would be.
    let ranks = r#"if [ $PMI_RANK = 0 ]; then
            printf '%4092s\ncut' | dd bs=4096 iflag=fullblock status=none; touch "$0/written"
        else
            until [ -e "$0/written" ]; do sleep 0.05; done; printf other
        fi; exec sleep 1000"#;
    let folder = tempfile::tempdir().unwrap();
    let mut job = Running::start(script("-n 2", ranks).arg(folder.path()));
    job.lines(1);
    job.expect_text("other");
    job.signal(Signal::TERM);
    assert_eq!(job.finish().stdout, "cut");
}

#[test]
fn streams_that_share_a_file_keep_their_order() {
    let job = "tagwire run -n 1 sh -c 'echo 1 >&2; echo 2; echo 3 >&2; exit 9' 2>&1";
    assert_eq!(finish(&mut shell(job)).stdout, "1\n2\n3\ntagwire: rank 0 exited with status 9\n");
}

#[test]
fn input_goes_to_rank_zero_alone() {
    let job = finish(&mut shell(r#"echo hi | tagwire run -n 3 sh -c 'echo "$PMI_RANK:$(cat)"'"#));
    assert_eq!(job.sorted_lines(), ["0:hi", "1:", "2:"]);
}

#[test]
fn a_reader_that_leaves_ends_the_ranks_that_write() {
    assert_eq!(finish(&mut shell("tagwire run -n 2 yes | head -n 1")).stdout, "y\n");
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    finish(&mut shell("tagwire run -n 1 echo hi >/dev/full")).expect(1, "No space left");
}

#[test]
fn a_reader_that_stalls_does_not_keep_the_job_from_ending() {
    let mut job = Running::start(&mut script("-n 2 --grace 0", "yes"));
    job.lines(1);
    job.signal(Signal::TERM);
    assert_eq!(job.wait(), Some(143));
}

#[test]
fn a_note_starts_a_line_of_its_own() {
    let job = finish(&mut script("-n 1", "printf unfinished >&2; exit 3")).expect(3, "");
    assert!(job.stderr.lines().any(|it| it == "tagwire: rank 0 exited with status 3"), "{job:?}");
}
