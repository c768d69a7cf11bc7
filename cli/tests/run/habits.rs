//! The command lines that people type for Open MPI and MPICH.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{Running, TAGWIRE, as_ranks, finish, script, shell, tagwire_run};

#[test]
fn mpiexec_and_mpirun_are_the_launcher_whether_linked_or_copied() {
    let folder = tempfile::tempdir().unwrap();
    symlink(TAGWIRE, folder.path().join("mpiexec")).unwrap();
    // A file that this process wrote could be held open by another test's child.
    finish(Command::new("cp").arg(TAGWIRE).arg(folder.path().join("mpirun"))).expect(0, "");
    for name in ["mpiexec", "mpirun"] {
        let run = |words: &[&str]| finish(Command::new(folder.path().join(name)).args(words));
        assert_eq!(run(&["-np", "2", "printenv", "PMI_SIZE"]).expect(0, "").stdout, "2\n2\n");
        for flag in ["--version", "-version", "-V"] {
            let version = format!("{name} (Tagwire) {}\n", env!("CARGO_PKG_VERSION"));
            assert_eq!(run(&[flag]).expect(0, "").stdout, version);
        }
        assert!(run(&["-help"]).expect(0, "").stdout.contains(&format!("Usage: {name} ")));
        run(&[]).expect(2, "<PROGRAM>");
    }
}

#[test]
fn every_way_to_ask_for_three_ranks_gives_three() {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = tempfile::NamedTempFile::new().unwrap();
    fs::write(&hosts, "# This host\n\nlocalhost slots=2 max_slots=9\nlocalhost:1 # again\n")
        .unwrap();
    for options in [
        "-np 3",
        "--np=3",
        "--n 3",
        "-n3",
        "-c 3",
        "-ppn 3",
        "--host localhost:3",
        "-H localhost,127.0.0.1:2",
        &format!("-hosts {host}:3"),
        "-host localhost -n 3",
        "--host localhost --host localhost:2",
        "--map-by ppr:3:node --bind-to NONE -launcher fork --stdin 0",
        "-n 3 --map-by ppr:2:socket",
        "-n 3 --map-by NUMA --bind-to l2cache",
        &format!("-f {}", hosts.path().display()),
        "--allow-run-as-root --oversubscribe -np 3 --bind-to core:overload-allowed",
        "-allow-run-as-root -oversubscribe -n 3 -bind-to none --map-by :OVERSUBSCRIBE -genvall",
    ] {
        let job = finish(tagwire_run(options).args(["printenv", "PMI_SIZE"]));
        assert_eq!(job.expect(0, "").stdout, "3\n3\n3\n", "{options}");
    }
    assert_eq!(finish(&mut script("", "echo $PMI_SIZE")).stdout, "1\n");
}

#[test]
fn each_program_has_its_own_ranks_arguments_variables_and_directory() {
    let job = finish(&mut shell(
        r#"say='echo $PMI_RANK/$PMI_SIZE $0 $(pwd -P) $A,$B,$C,$D,$E,$F'
        cd /dev; export A=inherited
        tagwire run -x A -x B=x=1 -genv C genv -env D -1 -wdir / sh -c "$say" first \
            : -np 2 -env C=own -x E=x sh -c "$say" -n \
            : -genv F=late -wdir ../proc sh -c "$say" :x"#,
    ));
    let expected = [
        "0/4 first / inherited,x=1,genv,-1,,late",
        "1/4 -n /dev inherited,x=1,own,,x,late",
        "2/4 -n /dev inherited,x=1,own,,x,late",
        "3/4 :x /proc inherited,x=1,genv,,,late",
    ];
    assert_eq!(job.expect(0, "").sorted_lines(), expected);
}

#[test]
fn a_worker_knows_which_program_it_is() {
    let launch = r#"two() { tagwire run "$@" : -n 2 "$@"; }; two"#;
    let job = as_ranks(launch, || {
        let worker = pml::Worker::join().unwrap();
        assert_eq!((worker.size(), worker.appnum()), (3, Some(worker.rank().0.min(1))));
        eprintln!("checked");
        worker.close().unwrap();
    });
    assert_eq!(job.expect(0, "").stderr, "checked\n".repeat(3));
}

#[test]
fn each_program_may_follow_two_dashes_and_gets_the_jobs_ranks_for_each_host() {
    let job = finish(&mut tagwire_run("-ppn 2 --grace 9 -- echo a : -- echo b"));
    assert_eq!(job.expect(0, "").sorted_lines(), ["a", "a", "b", "b"]);
}

#[test]
fn a_bare_name_is_looked_for_on_the_path_and_then_in_the_working_directory() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["echo", "not-on-the-path"] {
        symlink("/bin/pwd", folder.path().join(name)).unwrap();
    }
    let run = |name| finish(tagwire_run("").arg("-wdir").arg(folder.path()).arg(name)).stdout;
    assert_eq!(run("echo"), "\n");
    let directory = fs::canonicalize(folder.path()).unwrap();
    assert_eq!(run("not-on-the-path"), format!("{}\n", directory.display()));
}

#[test]
fn what_cannot_be_honoured_starts_nothing_and_says_what_to_use() {
    for (words, advice) in [
        ("--host localhost,elsewhere.invalid:2 echo", "start the same program with srun"),
        ("-hostfile /no/hosts echo", "No such file"),
        ("--mca btl self echo", "TAGWIRE_BTL"),
        ("--map-by ppr:2:socket echo", "needs `-n N`"),
        ("--map-by dist echo", "--cores-per-rank"),
        ("-bind-to user:0,1 echo", "taskset"),
        ("--bind-to none --map-by slot:PE=1 echo", "needs `--bind-to auto` or `core`"),
        ("--no-such-option echo", "no option `--no-such-option`"),
        ("-H localhost:0 echo", "not a number of slots"),
        ("echo : -wdir /no/such/folder echo", "No such file"),
        ("-x =1 echo", "no name"),
        ("-env A", "needs a name and a value"),
        ("-np", "needs a value"),
        ("echo :", "a program on each side"),
        (": echo", "a program on each side"),
        ("-n 4294967295 echo : echo", "too many ranks"),
    ] {
        let job = finish(&mut tagwire_run(&format!("--grace=9 {words}")));
        assert_eq!(job.expect(2, advice).stdout, "");
    }
    finish(script("", "echo").env("MPIEXEC_TIMEOUT", "soon")).expect(2, "MPIEXEC_TIMEOUT=\"soon\"");
    finish(&mut tagwire_run("--grace=9 sleep 1000 : /no/b")).expect(127, "start /no/b as rank 1");
}

#[test]
fn a_job_ends_at_its_time_limit_and_not_before() {
    let sleep = |options| script(options, "exec sleep 1000");
    finish(sleep("-n 2 --timeout 1").env("MPIEXEC_TIMEOUT", "1000")).expect(124, "limit of 1s");
    finish(sleep("--keep-going").env("MPIEXEC_TIMEOUT", "1")).expect(124, "limit of 1s");
    for options in ["--timeout 1000", "-timeout 0", "--timeout -1"] {
        finish(&mut script(options, "exit 7")).expect(7, "status 7");
    }
}

#[test]
fn a_reader_that_stalls_does_not_keep_a_job_past_its_time_limit() {
    assert_eq!(Running::start(&mut script("--timeout 1 --grace 0", "yes")).wait(), Some(124));
}

#[test]
fn a_job_that_ends_in_time_waits_for_its_reader() {
    // More than the reader's pipe holds, and less than that and the rank's together.
    let job = "tagwire run --timeout 2 --grace 0 head -c 100000 /dev/zero | (sleep 3; wc -c)";
    assert_eq!(finish(&mut shell(job)).stdout, "100000\n");
}

#[test]
fn labels_start_every_line_and_name_its_rank_and_stream() {
    let text = r"printf 'a\nb\r\n'; echo c >&2";
    let job = finish(&mut script("-n 2 -l", text));
    assert_eq!(job.sorted_lines(), ["[0] a", "[0] b", "[1] a", "[1] b"]);
    assert!(job.stderr.contains("[0] c\n") && job.stderr.contains("[1] c\n"), "{job:?}");

    let job = "tagwire run -n 2 --tag-output sh -c 'printf out; printf err >&2' 2>&1";
    let expected = ["0]<stderr>: err", "0]<stdout>: out", "1]<stderr>: err", "1]<stdout>: out"];
    assert_eq!(finish(&mut shell(job)).sorted_lines(), expected.map(|it| format!("[1,{it}")));
}

#[test]
fn a_labelled_line_that_is_written_in_parts_has_one_label() {
    let rank = r"trap 'printf %b 2\\r3\\n; exit' USR1; printf 1; while sleep 0.05; do :; done";
    let mut job = Running::start(&mut script("-prepend-rank", rank));
    job.expect_text("[0] 1");
    job.signal(Signal::USR1);
    assert_eq!(job.finish().stdout, "2\r[0] 3\n");
}
