//! Seeded random traffic with faults, on every transport. `pml/soak` does the work.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

/// What [`stage`] takes: the programs, and the stand-ins for hardware that the soak looks for
/// beside itself.
const FILES: [&str; 5] = ["soak", "tagwire", "hello", "libverbs_model.so", "libcuda_sim.so"];

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Build with optimisation, and without debug assertions
    #[arg(long)]
    release: bool,
    /// For the soak: parts of scenarios' names, --messages N, --seed N; `-- --help` lists them
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

impl Options {
    pub(crate) fn run(self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let soak = stage(folder.path(), self.release)?;
        shell::run(Command::new(soak).args(self.arguments))
    }
}

/// Builds [`FILES`] and copies them into `folder`. Returns the soak's path.
pub(super) fn stage(folder: &Path, release: bool) -> Result<PathBuf> {
    let mut cargo = shell::cargo();
    // With an example among them, they share what `cargo test --workspace` builds.
    cargo.args(["build", "--workspace", "--bin=soak", "--bin=tagwire", "--example=hello"]);
    cargo.arg("--message-format=json-render-diagnostics").args(release.then_some("--release"));
    let messages: Vec<Value> = shell::read(&mut cargo)?.lines().flat_map(str::parse).collect();
    let built = messages.iter().filter_map(|it| it["filenames"].as_array()).flatten();
    let built: Vec<&Path> = built.filter_map(Value::as_str).map(Path::new).collect();
    for name in FILES {
        let file = built.iter().find(|path| path.ends_with(name));
        fs::copy(file.with_context(|| format!("cargo built no {name}"))?, folder.join(name))?;
    }
    Ok(folder.join(FILES[0]))
}
