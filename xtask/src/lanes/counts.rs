//! Guards the fast path with counts that do not depend on timing. Allocations are counted in
//! `pml`'s own tests.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::artifacts::Artifacts;
use crate::shell;

const MESSAGES: u32 = 16_000;

/// The most instructions for sending and receiving one 8-byte message over shared memory, on
/// x86-64. Each is a tenth or so above what was measured, for the sake of other compilers.
const BUDGETS: &[(&str, f64)] = &[
    ("blocking", 585.0),
    ("non-blocking", 390.0),
    ("tokens", 335.0),
    ("out-of-order", 640.0),
    ("unexpected", 720.0),
];

/// Sockets are looked at once in a tick of the clock, which under valgrind is not many messages.
const SYSTEM_CALLS: f64 = 0.1;

/// How much more a message may cost beside 4,096 idle peers than beside two.
const CROWD: f64 = 1.1;

pub(super) fn run() -> Result<()> {
    shell::require(&[("valgrind", "valgrind")])?;
    let built = Artifacts::build(["--quiet", "--release", "--package", "tagwire-counts"])?;
    let program = built.program("tagwire-counts", "counts")?;

    let mut failed = 0;
    let mut judge = |what: &str, value: f64, most: f64| {
        let verdict = if value <= most { "ok" } else { "OVER" };
        println!("{what:<50} {value:>8.2}  at most {most:>6.1}  {verdict}");
        failed += usize::from(value > most);
    };
    for &(case, budget) in BUDGETS {
        let (instructions, system_calls) = count(program, case)?;
        judge(&format!("{case}: instructions a message"), instructions, budget);
        judge(&format!("{case}: system calls a message"), system_calls, SYSTEM_CALLS);
    }
    let growth = count(program, "4096-peers")?.0 / count(program, "2-peers")?.0;
    judge("instructions beside 4,096 idle peers, over two", growth, CROWD);

    println!("counts: {} passed, {failed} failed", 2 * BUDGETS.len() + 1 - failed);
    ensure!(failed == 0, "the fast path is over its budget");
    Ok(())
}

/// Instructions and system calls for each message of a case.
fn count(program: &Path, case: &str) -> Result<(f64, f64)> {
    let profile = shell::target_dir().join(format!("callgrind.{case}"));
    let mut valgrind = Command::new("valgrind");
    valgrind.args([
        "--quiet",
        "--tool=callgrind",
        "--collect-systime=yes",
        "--toggle-collect=counted",
    ]);
    valgrind.arg(format!("--callgrind-out-file={}", profile.display()));
    shell::run(valgrind.arg(program).args([case, &MESSAGES.to_string()]))?;

    let profile = std::fs::read_to_string(&profile)?;
    let totals =
        profile.lines().find_map(|line| line.strip_prefix("totals:")).context("no totals")?;
    // The events are instructions, system calls and their time. Trailing zeros are left out.
    let totals = totals.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let each = |event: usize| totals.get(event).unwrap_or(&0.0) / f64::from(MESSAGES);
    ensure!(each(0) >= 1.0, "callgrind counted nothing in {case}");
    Ok((each(0), each(1)))
}
