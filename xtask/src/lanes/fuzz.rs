//! Every fuzz target for a short while, from an empty corpus and under AddressSanitizer.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// How long to run each target
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The fuzzer's seed; 0 draws one
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Only these targets
    targets: Vec<String>,
}

/// With one unit for each crate, as cargo-fuzz would have it, the build leaves cores idle.
const BUILD: [&str; 2] = ["--codegen-units", "4"];

impl Options {
    pub(super) fn run(mut self) -> Result<()> {
        shell::require(&[("c++", "g++")])?;
        let installed = shell::cargo().args(["fuzz", "--version"]).output()?.status.success();
        ensure!(installed, "missing cargo-fuzz: cargo install --locked cargo-fuzz");

        // The targets are outside the workspace, and should still get its versions of every crate.
        fs::copy(shell::root().join("Cargo.lock"), shell::root().join("fuzz/Cargo.lock"))?;
        let all = shell::read(&mut cargo_fuzz("list"))?;
        let all: Vec<String> = all.lines().map(str::to_owned).collect();
        if let Some(unknown) = self.targets.iter().find(|target| !all.contains(target)) {
            anyhow::bail!("there is no target {unknown}; there are {}", all.join(", "));
        }
        if self.targets.is_empty() {
            shell::run(cargo_fuzz("build").args(BUILD))?;
            self.targets = all;
        }

        let mut failed = 0;
        for target in &self.targets {
            let outcome = self.fuzz(target);
            failed += usize::from(outcome.is_err());
            println!("{target:<12} {}", outcome.unwrap_or_else(|error| format!("FAILED: {error}")));
        }
        println!("fuzz: {} passed, {failed} failed", self.targets.len() - failed);
        ensure!(failed == 0 && !self.targets.is_empty(), "fuzzing found a fault, or no target");
        Ok(())
    }

    /// Runs one target, and says how far it got.
    fn fuzz(&self, target: &str) -> Result<String> {
        let corpus = tempfile::tempdir()?;
        let mut command = cargo_fuzz("run");
        command.args(BUILD).arg(target).arg(corpus.path()).arg("--");
        command.args([format!("-max_total_time={}", self.seconds), format!("-seed={}", self.seed)]);
        // Long inputs from the start, and no allocation of a size that only a peer vouches for.
        command.args(["-len_control=0", "-max_len=512", "-malloc_limit_mb=64", "-timeout=60"]);
        let output = command.output().with_context(|| format!("cannot start {command:?}"))?;

        // As in `#1234 DONE cov: 567 ft: 890 ...`.
        let log = String::from_utf8_lossy(&output.stderr);
        let summary = log.lines().find_map(|line| {
            let words: Vec<_> = line.strip_prefix('#')?.split_whitespace().collect();
            let [runs, "DONE", "cov:", edges, ..] = words[..] else { return None };
            Some(format!("{runs:>8} runs, {edges:>5} edges"))
        });
        summary.filter(|_| output.status.success()).with_context(|| {
            let is_progress = |line: &&str| line.starts_with('#') || line.contains("NEW_FUNC");
            log.lines().filter(|line| !is_progress(line)).collect::<Vec<_>>().join("\n")
        })
    }
}

fn cargo_fuzz(subcommand: &str) -> Command {
    let mut cargo = shell::cargo();
    // Sanitizers are not stable yet.
    cargo.env("RUSTC_BOOTSTRAP", "1").args(["fuzz", subcommand]);
    cargo
}
