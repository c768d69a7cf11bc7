//! What the lane proves.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::job::{Finished, Launcher, Launchers, wait_until};
use super::sandbox::{HEAD, HOSTS, Sandbox};
use super::{programs, slurm};
use crate::shell;

type Case = fn(&Cluster<'_>, Launcher) -> Result<()>;

/// A case, under its function's name.
macro_rules! case {
    ($function:ident, $launchers:expr) => {
        (stringify!($function), $function as Case, $launchers.as_slice())
    };
}

pub(super) fn run(launchers: &Launchers<'_>, sandbox: &Sandbox, filter: &str) -> Result<()> {
    use Launcher::{Hydra, HydraPort, OpenMpi, SlurmPmi2, SlurmPmix, Tagwire};
    let cases = [
        case!(four_kibibytes_reach_the_next_rank, Launcher::ALL),
        case!(an_all_to_all_is_verified, Launcher::ALL),
        case!(each_rank_learns_which_program_it_runs, [Tagwire, Hydra, HydraPort, OpenMpi]),
        case!(sixty_four_ranks_fit_in_1024_descriptors, [Tagwire]),
        case!(a_job_runs_where_its_process_group_has_no_number, [Tagwire]),
        case!(three_hosts_use_shared_memory_within_and_udp_between, [Hydra]),
        case!(an_abort_ends_the_job, Launcher::ALL),
        case!(an_abort_from_a_signal_handler_ends_the_job, [Tagwire, Hydra, OpenMpi]),
        case!(a_crash_is_named_before_the_failures_that_it_causes, [Tagwire]),
        case!(an_exit_without_finalizing_ends_the_job, [Tagwire]),
        case!(the_inner_launcher_wins_inside_every_other, [Tagwire, Hydra, HydraPort, OpenMpi]),
        case!(a_step_ignores_the_port_of_a_launcher_around_it, [SlurmPmi2, SlurmPmix]),
        case!(every_example_runs_without_eager_messages, [Tagwire]),
        case!(a_missing_rank_is_an_error_that_names_the_fence, Launcher::ALL),
        case!(a_dead_manager_is_an_error, [Hydra, OpenMpi]),
        case!(an_unreachable_pmix_server_is_an_error, [OpenMpi, SlurmPmix]),
        case!(four_tasks_without_a_manager_are_refused, [SlurmPmi2]),
        case!(a_program_run_directly_in_an_allocation_is_alone, [SlurmPmi2]),
    ];
    slurm::start(sandbox)?;
    let cluster = Cluster { launchers, sandbox };
    let (mut passed, mut failed) = (0, 0);
    for (name, case, launchers) in cases {
        for &launcher in launchers {
            let name = format!("{name} ({})", launcher.name());
            if !name.contains(filter) {
                continue;
            }
            match case(&cluster, launcher) {
                Ok(()) => {
                    passed += 1;
                    println!("ok      {name}");
                }
                Err(error) => {
                    failed += 1;
                    println!("FAILED  {name}: {error:#}");
                }
            }
        }
    }
    println!("launchers: {passed} passed, {failed} failed");
    ensure!(passed + failed > 0, "no case's name contains {filter:?}");
    ensure!(failed == 0, "some cases failed");
    Ok(())
}

struct Cluster<'a> {
    launchers: &'a Launchers<'a>,
    sandbox: &'a Sandbox,
}

impl Cluster<'_> {
    /// Runs the all-to-all example under `launch`, and requires that every message was checked.
    fn all_to_all(&self, launch: &mut Command, ranks: u32) -> Result<Finished> {
        const LENGTHS: [&str; 3] = ["8", "1000", "100000"];
        let job = Finished::run(launch.arg(self.launchers.example("alltoall")).args(LENGTHS))?;
        job.verified(ranks, LENGTHS.len() as u32)?;
        Ok(job)
    }

    /// Runs `endings.c` on six ranks, each after the words of `wrapper`.
    fn ending(&self, launcher: Launcher, wrapper: &[&str], ending: &str) -> Result<Finished> {
        let mut job = self.launchers.job(launcher, 6);
        Finished::run(job.args(wrapper).arg(self.launchers.example("endings")).arg(ending))
    }

    /// Requires that a job of three under `inner` forms, when `inner` is the one rank of `outer`.
    fn nested(&self, outer: Launcher, inner: Launcher) -> Result<()> {
        let (mut job, launch) = (self.launchers.job(outer, 1), self.launchers.job(inner, 3));
        // The inner launcher's own variables say that it may run as root.
        job.envs(launch.get_envs().filter_map(|(name, value)| Some((name, value?))));
        // Under Slurm, Hydra would ask for a second step, and wait for the first to end.
        job.env("HYDRA_LAUNCHER", "fork");
        job.arg(launch.get_program()).args(launch.get_args()).arg(self.launchers.example("ring"));
        let job = Finished::run(&job)?;
        let joined = format!("rank 2 of 3 checked rank 0 over {}", inner.protocol());
        let checked = job.exited_with(0).and_then(|job| job.printed(&joined));
        checked.map(drop).with_context(|| format!("inside {}", outer.name()))
    }

    /// Runs a shell script as every rank, with the ring example as its `$0`.
    fn around_ring(&self, launcher: Launcher, ranks: u32, script: &str) -> Result<Finished> {
        let ring = self.launchers.example("ring");
        Finished::run(self.launchers.job(launcher, ranks).args(["sh", "-c", script]).arg(ring))
    }
}

fn a_job_runs_where_its_process_group_has_no_number(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    let job = cluster.launchers.job(launcher, 2);
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc"]).arg(job.get_program()).args(job.get_args());
    cluster.all_to_all(&mut unshare, 2).map(drop)
}

fn four_kibibytes_reach_the_next_rank(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    let job = cluster.around_ring(launcher, 4, r#"said=$("$0") && echo "$said, parent $PPID.""#)?;
    job.exited_with(0)?;
    let parent = job.output.split([' ', '.']).skip_while(|word| *word != "parent").nth(1);
    let parent = parent.unwrap_or_default();
    // A TCP connection does not say which process is at its other end.
    let known = if launcher == Launcher::HydraPort { "unknown" } else { parent };
    for rank in 0..4 {
        let (next, protocol) = ((rank + 1) % 4, launcher.protocol());
        job.printed(&format!(
            "rank {rank} of 4 checked rank {next} over {protocol}; launcher {known},"
        ))?;
    }
    Ok(())
}

fn an_all_to_all_is_verified(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    cluster.all_to_all(&mut cluster.launchers.job(launcher, 4), 4).map(drop)
}

fn each_rank_learns_which_program_it_runs(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    let (mut job, ring) = (cluster.launchers.job(launcher, 2), cluster.launchers.example("ring"));
    let job = Finished::run(job.arg(&ring).args([":", "-n", "1"]).arg(&ring))?;
    job.exited_with(0)?.printed("in program 1, rank 2 of 3")?;
    job.check(job.output.matches("in program").count() == 1, "the rest in program 0").map(drop)
}

fn sixty_four_ranks_fit_in_1024_descriptors(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    // The kernel holds descriptors in transit to the same limit, but only without these powers.
    let mut limited = Command::new("setpriv");
    limited.args(["--bounding-set=-sys_resource,-sys_admin", "prlimit", "--nofile=1024"]);
    let job = cluster.launchers.job(launcher, 64);
    let job = cluster.all_to_all(limited.arg(job.get_program()).args(job.get_args()), 64)?;
    job.check(job.each_rank("usnic_sends", 64)? == [0; 64], "shared memory alone").map(drop)
}

fn three_hosts_use_shared_memory_within_and_udp_between(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    let mut hydra = cluster.launchers.job(launcher, 9);
    hydra.args(["-hosts", &HOSTS.join(","), "-ppn", "3", "-localhost", HEAD]);
    hydra.args(["-launcher", "rsh", "-launcher-exec"]).arg(cluster.sandbox.remote_shell());
    let job = cluster.all_to_all(&mut hydra, 9)?;
    for (peers, count, sends) in
        [("sm_rings_made", 2, "sm_sends"), ("usnic_connections", 6, "usnic_sends")]
    {
        job.check(job.each_rank(peers, 9)? == [count; 9], &format!("{peers}={count} everywhere"))?;
        let used = job.each_rank(sends, 9)?.iter().all(|&sends| sends >= 3 * count);
        job.check(used, &format!("{sends} to cover every message to those peers"))?;
    }
    Ok(())
}

fn an_abort_ends_the_job(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    // The wrappers never exit, so only the abort can end the job and give it a status.
    let job = cluster.around_ring(launcher, 4, r#""$0" --abort 42; exec sleep 1000"#)?;
    match launcher {
        Launcher::SlurmPmi2 => job.failed().map(drop),
        _ => job.exited_with(42).map(drop),
    }
}

fn an_abort_from_a_signal_handler_ends_the_job(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    // The wrappers never exit, so only the abort can end the job and give it a status.
    let wrapper = ["sh", "-c", r#""$@"; exec sleep 1000"#, "sh"];
    for ending in ["alarm", "threaded-alarm"] {
        let job = cluster.ending(launcher, &wrapper, ending)?;
        match launcher {
            Launcher::Tagwire => job.exited_with(42)?.printed("rank 1 aborted the job")?,
            // Other launchers may hear first from a rank that has lost rank 1.
            _ => job.failed()?.printed("rank 1: MPI_Abort was called with 42")?,
        };
    }
    Ok(())
}

fn a_crash_is_named_before_the_failures_that_it_causes(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    (0..20).try_for_each(|_| {
        let job = cluster.ending(launcher, &["prlimit", "--core=0"], "crash")?;
        job.exited_with(139)?.printed("rank 1 was killed by signal 11").map(drop)
    })
}

fn an_exit_without_finalizing_ends_the_job(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    let job = cluster.ending(launcher, &[], "exit")?;
    job.exited_with(1)?.printed("rank 1 exited without calling MPI_Finalize").map(drop)
}

fn the_inner_launcher_wins_inside_every_other(
    cluster: &Cluster<'_>,
    inner: Launcher,
) -> Result<()> {
    // Open MPI refuses to run inside itself.
    let is_possible = |&outer: &Launcher| (outer, inner) != (Launcher::OpenMpi, Launcher::OpenMpi);
    Launcher::ALL.into_iter().filter(is_possible).try_for_each(|outer| cluster.nested(outer, inner))
}

fn a_step_ignores_the_port_of_a_launcher_around_it(
    cluster: &Cluster<'_>,
    inner: Launcher,
) -> Result<()> {
    cluster.nested(Launcher::HydraPort, inner)
}

/// A program that relies on its sends being buffered deadlocks once its messages grow.
fn every_example_runs_without_eager_messages(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    let examples = programs::pml_examples()?;
    let readme = fs::read_to_string(shell::root().join("README.md"))?;
    for block in readme.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()) {
        let is_example = examples.iter().any(|(_, source)| source.contains(block));
        ensure!(is_example, "this program in README.md is in no example:\n{block}");
    }
    for ((name, _), ranks) in examples.iter().flat_map(|example| [(example, 1), (example, 4)]) {
        let mut job = cluster.launchers.job(launcher, ranks);
        job.arg(cluster.launchers.example(name)).env("TAGWIRE_EAGER_LIMIT", "0");
        Finished::run(&job)?.exited_with(0).with_context(|| format!("{name} on {ranks} ranks"))?;
    }
    Ok(())
}

fn a_missing_rank_is_an_error_that_names_the_fence(
    cluster: &Cluster<'_>,
    launcher: Launcher,
) -> Result<()> {
    let rank = launcher.rank_variable();
    let with_timeout = |seconds: u32| {
        let script = format!(r#"[ {rank} = 1 ] && exec sleep 1000; exec "$0" --timeout {seconds}"#);
        let job = cluster.around_ring(launcher, 2, &script)?;
        let error = format!("gave up after {seconds}s waiting for all 2 ranks to reach the fence");
        job.failed()?.printed(&error).map(drop)
    };
    // On a busy machine the short time-out may strike before the fence.
    with_timeout(1).or_else(|_| with_timeout(60))
}

fn a_dead_manager_is_an_error(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    // Rank 1 kills the manager instead of joining. Rank 0 can no longer print through it.
    let log = cluster.sandbox.scratch.join(format!("orphan of {}", launcher.name()));
    let (rank, path) = (launcher.rank_variable(), log.display());
    let script = format!(
        r#"[ {rank} = 0 ] && exec setsid -w "$0" 2>'{path}'
        until [ -e '{path}' ]; do sleep 0.1; done; sleep 0.5; kill -KILL $PPID"#
    );
    let job = cluster.around_ring(launcher, 2, &script)?;
    let said = || fs::read_to_string(&log).unwrap_or_default();
    wait_until(|| said().ends_with('\n'))?;
    let job = Finished { output: said(), ..job };
    job.failed()?.printed("lost the process manager while waiting for").map(drop)
}

/// Left to itself, libpmix would carry on as a job of one.
fn an_unreachable_pmix_server_is_an_error(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    let script = r#"exec env -i PMIX_NAMESPACE="$PMIX_NAMESPACE" PMIX_RANK="$PMIX_RANK" \
        TMPDIR="$(mktemp -d)" "$0""#;
    let job = cluster.around_ring(launcher, 2, script)?;
    job.failed()?.printed("lost the process manager while waiting for admission").map(drop)
}

fn four_tasks_without_a_manager_are_refused(cluster: &Cluster<'_>, _: Launcher) -> Result<()> {
    let mut srun = Command::new("srun");
    let job =
        Finished::run(srun.args(["--mpi=none", "-n4"]).arg(cluster.launchers.example("ring")))?;
    let refusals = job.output.matches("start it with `srun --mpi=pmix`").count();
    job.failed()?.check(refusals == 4, "advice from every task").map(drop)
}

fn a_program_run_directly_in_an_allocation_is_alone(
    cluster: &Cluster<'_>,
    _: Launcher,
) -> Result<()> {
    let mut salloc = Command::new("salloc");
    let job = Finished::run(salloc.arg("-n4").arg(cluster.launchers.example("ring")))?;
    job.exited_with(0)?.printed("started alone").map(drop)
}
