//! Building what the lane launches.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::artifacts::Artifacts;
use crate::shell;

/// The name and source of every example in the workspace that uses `pml`.
pub(super) fn pml_examples() -> Result<Vec<(String, String)>> {
    let mut examples = Vec::new();
    for folder in fs::read_dir(shell::root())? {
        for file in fs::read_dir(folder?.path().join("examples")).into_iter().flatten() {
            let path = file?.path();
            let main = if path.is_dir() { path.join("main.rs") } else { path.clone() };
            let source = fs::read_to_string(main).unwrap_or_default();
            if source.contains("use pml::") {
                let name = path.file_stem().context("an example has no name")?;
                examples.push((name.to_string_lossy().into_owned(), source));
            }
        }
    }
    examples.sort();
    Ok(examples)
}

/// Builds the launcher, the examples and `endings.c` into `built`, the debug profile's folder.
pub(super) fn build(built: &Path) -> Result<()> {
    const LIBRARY: &str = "tagwire-mpi-abi";
    let examples = pml_examples()?;
    let mut arguments = vec!["--quiet", "--workspace", "--bin=tagwire", "--example=ring"];
    arguments.extend(examples.iter().flat_map(|(name, _)| ["--example", name]));
    Artifacts::build(arguments)?;

    let mpi = Artifacts::build(["--quiet", "--package", LIBRARY])?;
    // The loader looks for the library under its versioned name.
    let folder = built.join("examples");
    let library = folder.join("libmpi_abi.so.1");
    fs::copy(mpi.shared_library(LIBRARY)?, &library)?;
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-Wl,-rpath,$ORIGIN", "-I"]);
    compiler.arg(mpi.generated(LIBRARY)?).arg("-o").arg(folder.join("endings"));
    shell::run(compiler.arg(shell::root().join("xtask/src/lanes/launchers/endings.c")).arg(library))
}
