//! Shared memory between containers, and under valgrind.

use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// Gives any user the right to make further namespaces, and keeps their mounts private.
const AS_ROOT: &str = "unshare --user --map-root-user --mount";

pub(crate) fn run() -> Result<()> {
    shell::require(&[("unshare", "util-linux"), ("mount", "mount"), ("valgrind", "valgrind")])?;
    shell::run(Command::new("unshare").args(AS_ROOT.split(' ').skip(1)).arg("true"))
        .context("user namespaces are not allowed here; run this lane as root")?;
    shell::run(test("sm", AS_ROOT).args(["--", "--ignored", "namespaces::"]))?;
    shell::run(&mut test(
        "memcheck",
        "valgrind --quiet --error-exitcode=1 --leak-check=full --show-possibly-lost=no --errors-for-leak-kinds=definite",
    ))
}

/// The command that runs one of the crate's test programs under `runner`.
fn test(name: &str, runner: &str) -> Command {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--package", "tagwire-sm-btl", "--test", name]);
    cargo.args(["--config", &format!("target.'cfg(all())'.runner = {runner:?}")]);
    cargo
}
