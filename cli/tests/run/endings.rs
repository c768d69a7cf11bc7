//! Failures, signals, and leaving nothing behind.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::{Running, TAGWIRE, finish, script, shell};

/// Prints the supervisor's id, its own, a child's, and that of a daemon in another session.
const FAMILY: &str = "sleep 1000 & child=$!
    daemon=$(setsid -f sh -c 'echo $$; exec sleep 1000 >/dev/null')
    echo $PPID $$ $child $daemon";

fn family_of(job: &mut Running, ranks: usize) -> Vec<Pid> {
    let pid = |word: &str| Pid::from_raw(word.parse().unwrap()).unwrap();
    let family: Vec<_> = job.lines(ranks).join(" ").split(' ').map(pid).collect();
    assert_eq!(family.len(), 4 * ranks);
    family
}

fn is_alive(pid: &Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid()));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_failed_rank_ends_the_job_with_its_status() {
    for (how, status, note) in [
        ("exit 7", 7, "tagwire: rank 2 exited with status 7\n"),
        ("kill -KILL $$", 137, "tagwire: rank 2 was killed by signal 9 (Killed)\n"),
    ] {
        let text = format!("[ $PMI_RANK = 2 ] && {how}; exec sleep 1000");
        assert_eq!(finish(&mut script("-n 4", &text)).expect(status, "").stderr, note);
    }
}

#[test]
fn with_keep_going_the_survivors_finish_and_the_first_failure_is_the_status() {
    let text = "echo $PMI_RANK $$; trap 'echo survived; exit 5' USR1; echo; sleep 1000 & wait";
    let mut job = Running::start(&mut script("-n 2 --keep-going", text));
    let victim = job.lines(4).iter().find_map(|line| line.strip_prefix("1 ")?.parse().ok());
    let victim = Pid::from_raw(victim.unwrap()).unwrap();
    kill_process(victim, Signal::KILL).unwrap();
    while rustix::process::test_kill_process(victim).is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
    job.signal(Signal::USR1);
    assert_eq!(job.finish().expect(137, "rank 0 exited with status 5").stdout, "survived\n");
}

#[test]
fn signals_reach_every_rank() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1"), (Signal::USR2, "USR2")] {
        let text =
            format!("trap 'echo got {name}; exit' {name}; echo; while :; do sleep 0.05; done");
        let mut job = Running::start(&mut script("-n 3", &text));
        job.lines(3);
        job.signal(signal);
        assert_eq!(job.finish().stdout, format!("got {name}\n").repeat(3));
    }
}

#[test]
fn ranks_that_ignore_a_signal_are_killed_after_the_grace_period() {
    let mut job = Running::start(&mut script("-n 2 --grace 0", "trap '' TERM; echo; sleep 1000"));
    job.lines(2);
    job.signal(Signal::TERM);
    job.finish().expect(143, "killing the ranks that outlived signal 15");
}

#[test]
fn under_nohup_a_hang_up_leaves_the_job_running() {
    let rank = "trap 'echo done; exit 0' USR1; echo; sleep 1000 & wait";
    let mut nohup = std::process::Command::new("nohup");
    nohup.args([TAGWIRE, "run", "-n1", "--grace=0", "sh", "-c", rank]);
    let mut job = Running::start(&mut nohup);
    job.lines(1);
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    assert_eq!(job.finish().expect(0, "").stdout, "done\n");
}

#[test]
fn a_job_that_succeeds_leaves_no_process_behind() {
    let mut job = Running::start(&mut script("-n 2", FAMILY));
    let family = family_of(&mut job, 2);
    assert_eq!(job.wait(), Some(0));
    assert!(!family.iter().any(is_alive));
}

#[test]
fn killing_the_launcher_its_group_or_its_supervisor_leaves_no_process_behind() {
    let kills: [fn(Pid, Pid) -> _; 3] = [
        |front, _| kill_process(front, Signal::KILL),
        |front, _| kill_process_group(front, Signal::KILL),
        |_, supervisor| kill_process(supervisor, Signal::KILL),
    ];
    for kill in kills {
        let text = format!("trap '' TERM; {FAMILY}; wait");
        let mut job = Running::start(script("-n 3", &text).process_group(0));
        let family = family_of(&mut job, 3);
        assert!(family.iter().all(is_alive));
        kill(job.pid(), family[0]).unwrap();
        assert_ne!(job.wait(), Some(0));
        while family.iter().any(is_alive) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn a_child_that_the_launcher_inherited_is_spared() {
    let job = finish(&mut shell(r#"sleep 100 >&- 2>&- & echo $!; exec "$0" run -n 1 true"#));
    let bystander = Pid::from_raw(job.stdout.trim().parse().unwrap()).unwrap();
    assert!(is_alive(&bystander));
    kill_process(bystander, Signal::KILL).unwrap();
}
