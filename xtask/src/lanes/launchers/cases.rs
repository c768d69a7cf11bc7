//! What the lane proves.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::job::{Finished, Launcher, Launchers, wait_until};
use super::sandbox::Sandbox;
use super::slurm::Slurm;

type Case = fn(&Cluster<'_>, Launcher) -> Result<()>;

/// A case, under its function's name.
macro_rules! case {
    ($function:ident, $launchers:expr) => {
        (stringify!($function), $function as Case, $launchers.as_slice())
    };
}

pub(super) fn run(launchers: &Launchers<'_>, sandbox: &Sandbox, filter: &str) -> Result<()> {
    use Launcher::{Hydra, OpenMpi, SlurmPmi2};
    let cases = [
        case!(four_kibibytes_reach_the_next_rank, Launcher::ALL),
        case!(an_abort_ends_the_job, Launcher::ALL),
        case!(a_missing_rank_is_an_error_that_names_the_fence, Launcher::ALL),
        case!(a_dead_manager_is_an_error, [Hydra, OpenMpi]),
        case!(four_tasks_without_a_manager_are_refused, [SlurmPmi2]),
        case!(a_program_run_directly_in_an_allocation_is_alone, [SlurmPmi2]),
    ];
    let cluster = Cluster { launchers, sandbox, slurm: Slurm::start(sandbox)? };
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
    slurm: Slurm,
}

impl Cluster<'_> {
    fn job(&self, launcher: Launcher, ranks: u32) -> Command {
        self.launchers.job(launcher, ranks, &self.slurm)
    }

    /// Runs a shell script as every rank, with the ring example as its `$0`.
    fn around_ring(&self, launcher: Launcher, ranks: u32, script: &str) -> Result<Finished> {
        let ring = self.launchers.example("ring");
        Finished::run(self.job(launcher, ranks).args(["sh", "-c", script]).arg(ring))
    }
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

fn an_abort_ends_the_job(cluster: &Cluster<'_>, launcher: Launcher) -> Result<()> {
    // The wrappers never exit, so only the abort can end the job and give it a status.
    let job = cluster.around_ring(launcher, 4, r#""$0" --abort 42; exec sleep 1000"#)?;
    match launcher {
        Launcher::SlurmPmi2 => job.failed().map(drop),
        _ => job.exited_with(42).map(drop),
    }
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

fn four_tasks_without_a_manager_are_refused(cluster: &Cluster<'_>, _: Launcher) -> Result<()> {
    let mut srun = cluster.slurm.command("srun");
    let job =
        Finished::run(srun.args(["--mpi=none", "-n4"]).arg(cluster.launchers.example("ring")))?;
    let refusals = job.output.matches("start it with `srun --mpi=pmix`").count();
    job.failed()?.check(refusals == 4, "advice from every task").map(drop)
}

fn a_program_run_directly_in_an_allocation_is_alone(
    cluster: &Cluster<'_>,
    _: Launcher,
) -> Result<()> {
    let mut salloc = cluster.slurm.command("salloc");
    let job = Finished::run(salloc.arg("-n4").arg(cluster.launchers.example("ring")))?;
    job.exited_with(0)?.printed("started alone").map(drop)
}
