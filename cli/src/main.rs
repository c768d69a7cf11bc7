#![doc = include_str!("../README.md")]

mod info;
mod perf;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Tagged messages between processes, over shared memory, UDP, RDMA and CUDA IPC.
#[derive(Debug, Parser)]
#[command(name = "tagwire", version)]
enum Command {
    /// Start ranks of a program on this host
    Run(run::Job),
    /// Measure latency, message rate and bandwidth between ranks
    Perf(perf::Perf),
    /// Show transports, devices and settings, and why anything is off
    Info(info::Info),
    /// The second process of `tagwire run`
    #[command(hide = true)]
    Supervise(run::Supervise),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(job) => job.launch(),
        Command::Perf(perf) => perf.run(),
        Command::Info(info) => info.run(),
        Command::Supervise(supervise) => supervise.run(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("tagwire: {error:#}");
        ExitCode::FAILURE
    })
}
