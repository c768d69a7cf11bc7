//! Shared memory between containers, and under valgrind.

use std::process::Command;

use anyhow::{Context, Result};

use super::selection::Selection;
use crate::shell;

/// Gives any user the right to make further namespaces, and keeps their mounts private.
const AS_ROOT: [&str; 4] = ["unshare", "--user", "--map-root-user", "--mount"];

const VALGRIND: [&str; 6] = [
    "valgrind",
    "--quiet",
    "--error-exitcode=1",
    "--leak-check=full",
    "--show-possibly-lost=no",
    "--errors-for-leak-kinds=definite",
];

pub(super) fn run() -> Result<()> {
    shell::require(&[("unshare", "util-linux"), ("mount", "mount"), ("valgrind", "valgrind")])?;
    shell::run(Command::new(AS_ROOT[0]).args(&AS_ROOT[1..]).arg("true"))
        .context("user namespaces are not allowed here; run this lane as root")?;
    let package = "tagwire-sm-btl";
    Selection { package, target: "sm", filters: &["namespaces::"] }.run_under(&AS_ROOT)?;
    Selection { package, target: "memcheck", filters: &[""] }.run_under(&VALGRIND)
}
