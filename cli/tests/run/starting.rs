//! What a rank starts with, and jobs that cannot start.

use rustix::thread::sched_getaffinity;

use crate::support::{TAGWIRE, finish, script, shell, tagwire_run};

#[test]
fn each_rank_learns_its_place_and_gets_its_arguments_untouched() {
    let mut job = script("-n 3", r#"echo "$PMI_RANK/$PMI_SIZE $0 $1 $2""#);
    let job = finish(job.args(["-n", "--keep-going", "a b"])).expect(0, "");
    assert_eq!(job.sorted_lines(), [0, 1, 2].map(|rank| format!("{rank}/3 -n --keep-going a b")));
}

#[test]
fn an_outer_launchers_variables_are_cleared_and_the_users_settings_are_not() {
    let mut job =
        script("-n 1", "echo $PMI_PORT$PMIX_NAMESPACE$OMPI_COMM_WORLD_RANK $PMIX_MCA_gds");
    job.envs(["PMI_PORT", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"].map(|name| (name, "outer")));
    assert_eq!(finish(job.env("PMIX_MCA_gds", "hash")).expect(0, "").stdout, "hash\n");
}

#[test]
fn ranks_are_bound_when_they_fit_and_only_then() {
    let cpus = sched_getaffinity(None).unwrap().count();
    let placements = |options: String| {
        let job =
            finish(&mut script(&options, "echo $(nproc) $(grep Cpus_allowed: /proc/$$/status)"));
        let mut lines: Vec<_> = job.sorted_lines().into_iter().map(str::to_owned).collect();
        lines.dedup();
        lines
    };
    for options in [format!("-n {cpus}"), format!("-n {cpus} --bind-to core")] {
        let bound = placements(options);
        assert_eq!(bound.len(), cpus as usize);
        assert!(bound.iter().all(|line| line.starts_with("1 ")), "{bound:?}");
    }
    let lone = "-n 1".to_owned();
    for options in [lone, format!("-n {}", cpus + 1), format!("-n {cpus} --bind-to none")] {
        let unbound = placements(options);
        assert!(unbound.len() == 1 && unbound[0].starts_with(&format!("{cpus} ")), "{unbound:?}");
    }
}

#[test]
fn a_rank_is_held_to_the_cores_that_were_asked_for_and_reported() {
    let placement = |options: &str| {
        let rank = "grep Cpus_allowed_list: /proc/$$/status | cut -f2";
        let job = finish(&mut script(&format!("--report-bindings {options}"), rank));
        assert_eq!(job.stderr, format!("tagwire: rank 0 is bound to CPUs {}", job.stdout));
        job.stdout
    };
    let one_core = placement("--cores-per-rank 1");
    for options in ["--map-by slot:PE=1", "-bind-to core:1"] {
        assert_eq!(placement(options), one_core, "{options}");
    }
    // A launcher that is itself such a rank has one core to give.
    let mut nested = tagwire_run("--cores-per-rank 1");
    nested.args([TAGWIRE, "run", "--cores-per-rank", "2", "true"]);
    finish(&mut nested).expect(1, "needs 1 x 2 cores, and the launcher may use 1;");
}

#[test]
fn a_rank_inherits_the_users_limit_no_blocked_signal_and_one_extra_descriptor() {
    let job = finish(&mut shell("ulimit -Sn 40; tagwire run -n 20 sh -c 'ulimit -n'"));
    assert_eq!(job.expect(0, "").stdout, "40\n".repeat(20));
    let job = finish(tagwire_run("-n 1").args(["grep", "SigBlk", "/proc/self/status"]));
    assert_eq!(job.stdout, "SigBlk:\t0000000000000000\n");
    let alone = finish(&mut shell("ls /proc/self/fd")).stdout.lines().count();
    let job = finish(tagwire_run("-n 3").args(["ls", "/proc/self/fd"]));
    assert_eq!(job.stdout.lines().count(), 3 * (alone + 1));
}

#[test]
fn a_program_that_cannot_start_is_reported_once_with_a_shells_status() {
    let job = finish(tagwire_run("-n 4").arg("/no/such/program")).expect(127, "/no/such/program");
    assert_eq!(job.stderr.lines().count(), 1);
    finish(tagwire_run("-n 4").arg("/dev/null")).expect(126, "Permission denied");
    finish(tagwire_run("-n 0").arg("true")).expect(2, "--ranks");
}

#[test]
fn running_out_of_descriptors_names_the_limit_and_ends_the_ranks_already_started() {
    finish(&mut shell("ulimit -n 40; tagwire run -n 64 sleep 1000")).expect(1, "ulimit -n");
}
