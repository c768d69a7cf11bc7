//! `cargo xtask`: builds, test lanes and benchmarks.

mod lanes;
mod shell;

use clap::Parser;

/// Builds, test lanes and benchmarks for the Tagwire workspace.
#[derive(Debug, Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Run tests that need root or more software than Rust and a C compiler
    #[command(subcommand)]
    Test(lanes::Lane),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test(lane) => lane.run(),
    }
}
