//! Some of a package's tests, run under another program.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::artifacts::Artifacts;
use crate::shell;

/// The tests of one target, ignored or not, whose names contain one of the filters.
pub(super) struct Selection {
    pub(super) package: &'static str,
    pub(super) target: &'static str,
    pub(super) filters: &'static [&'static str],
}

impl Selection {
    /// Runs the tests, with their command line added to that of `runner`.
    pub(super) fn run_under(&self, runner: &[&str]) -> Result<()> {
        let Self { package, target, filters } = *self;
        // With `--workspace`, this shares what `cargo test --workspace` builds.
        let built = Artifacts::build(["--workspace", "--test", target])?;
        let program = built.program(package, target)?;
        // The harness passes when it selects nothing, as it would after a module is renamed.
        for filter in filters {
            let list = shell::read(Command::new(program).args(["--list", filter]))?;
            ensure!(
                list.contains(": test\n"),
                "no test in {package}'s {target} matches {filter:?}"
            );
        }
        let mut command = Command::new(runner[0]);
        shell::run(command.args(&runner[1..]).arg(program).arg("--include-ignored").args(filters))
    }
}
