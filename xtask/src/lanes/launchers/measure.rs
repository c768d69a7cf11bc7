//! Start-up time and memory a rank, beside Open MPI's.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::job::{Finished, Launcher, Launchers};
use crate::peers::Peer;
use crate::shell;

const RANKS: [u32; 3] = [2, 16, 64];
/// The argument of the programs, and how many messages each rank then gets from each.
const WORK: [(&str, u32); 2] = [("none", 0), ("1000", 1)];

/// Open MPI starts fastest and smallest when it need not probe for networks.
const OPEN_MPI_OPTIONS: [&str; 6] = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"];

fn twin_program() -> PathBuf {
    shell::target_dir().join("release/alltoall-open-mpi")
}

pub(super) fn build_twin(open_mpi: &Peer) -> Result<()> {
    let source = shell::root().join("xtask/src/lanes/launchers/alltoall.c");
    let mut cc = open_mpi.compiler();
    shell::run(
        cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"]).arg(twin_program()).arg(source),
    )
}

/// Prints a table of medians over `rounds`, in each of which the contestants take turns.
pub(super) fn run(launchers: &Launchers<'_>, rounds: u32) -> Result<()> {
    let ours = launchers.example("alltoall");
    let contestants = [
        ("Tagwire, `tagwire run`", Launcher::Tagwire, &[][..], &ours),
        ("Tagwire, `mpirun`", Launcher::OpenMpi, &[], &ours),
        ("Open MPI, `mpirun`", Launcher::OpenMpi, &OPEN_MPI_OPTIONS, &twin_program()),
    ];
    println!(
        "| Ranks | Library, launcher | Start-up, ms | MiB a rank | With all-to-all, ms | MiB a rank |"
    );
    println!("|--:|---|--:|--:|--:|--:|");
    for ranks in RANKS {
        let mut samples = contestants.map(|_| WORK.map(|_| Vec::new()));
        for _ in 0..rounds {
            for ((_, launcher, options, program), row) in contestants.iter().zip(&mut samples) {
                for ((argument, messages), cell) in WORK.into_iter().zip(row) {
                    let mut job = launchers.job(*launcher, ranks);
                    cell.push(sample(
                        job.args(*options).arg(program).arg(argument),
                        ranks,
                        messages,
                    )?);
                }
            }
        }
        for ((name, ..), row) in contestants.iter().zip(samples) {
            let cells = row.map(|cell| {
                let (times, memories) = cell.into_iter().unzip();
                format!("{:.0} | {:.1}", median(times), median(memories))
            });
            println!("| {ranks} | {name} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}

/// Milliseconds from launch to exit, and the ranks' mean memory in MiB.
fn sample(command: &Command, ranks: u32, messages: u32) -> Result<(f64, f64)> {
    let job = Finished::run(command)?;
    job.verified(ranks, messages)?;
    let kib: u64 = job.each_rank("pss_kib", ranks)?.iter().sum();
    Ok((job.elapsed.as_secs_f64() * 1e3, kib as f64 / 1024.0 / f64::from(ranks)))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
