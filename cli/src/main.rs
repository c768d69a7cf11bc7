#![doc = include_str!("../README.md")]

mod info;
mod perf;
mod run;
mod unsupported;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// Tagged messages between processes, over shared memory, UDP, RDMA and CUDA IPC.
#[derive(Debug, Parser)]
#[command(name = "tagwire", version)]
enum Command {
    /// Start ranks of a program on this host
    Run(Box<run::Segment>),
    /// Measure latency, message rate and bandwidth between ranks
    Perf(perf::Perf),
    /// Show transports, devices and settings, and why anything is off
    Info(info::Info),
    /// List the MPI functions that a program or library imports and Tagwire lacks
    Unsupported(unsupported::Unsupported),
    /// The second process of `tagwire run`
    #[command(hide = true)]
    Supervise(run::Supervise),
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    let result = match launcher(&words) {
        Some((name, words)) => run::Job::parse(name, words).launch(),
        None => match Command::parse() {
            Command::Run(_) => unreachable!("it is listed only for the help"),
            Command::Perf(perf) => perf.run(),
            Command::Info(info) => info.run(),
            Command::Unsupported(unsupported) => unsupported.run(),
            Command::Supervise(supervise) => supervise.run(),
        },
    };
    result.unwrap_or_else(|error| {
        eprintln!("tagwire: {error:#}");
        ExitCode::FAILURE
    })
}

/// The launcher's name and arguments, if that is what was started. It reads them itself.
fn launcher(words: &[OsString]) -> Option<(&str, &[OsString])> {
    let (program, rest) = words.split_first()?;
    match Path::new(program).file_name().and_then(|name| name.to_str()) {
        Some(name @ ("mpiexec" | "mpirun")) => Some((name, rest)),
        _ => (rest.first()? == "run").then(|| ("tagwire run", &rest[1..])),
    }
}
