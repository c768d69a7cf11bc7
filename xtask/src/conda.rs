//! Installing programs from conda-forge.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

/// Makes an environment in `prefix`. `packages` may start with options for micromamba.
pub(crate) fn create(prefix: &Path, packages: &[impl AsRef<OsStr>]) -> Result<()> {
    ensure!(shell::which("micromamba").is_some(), "micromamba is not on PATH");
    let mut create = Command::new("micromamba");
    create.args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]);
    shell::run(create.arg("--prefix").arg(prefix).args(packages).stdout(std::io::stderr()))
}
