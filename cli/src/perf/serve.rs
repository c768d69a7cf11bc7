//! `tagwire perf --serve`: taking samples on the orders of `cargo xtask bench`.
//!
//! The top of `xtask/src/bench/workloads.c` describes the protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Error, Result};
use pml::Worker;

use super::workloads::Workloads;

pub(super) fn serve(worker: &Worker, socket: &Path) -> Result<()> {
    let driver = UnixStream::connect(socket)
        .with_context(|| format!("cannot connect to {}", socket.display()))?;
    let say = |line: String| (&driver).write_all((line + "\n").as_bytes());
    let version = env!("CARGO_PKG_VERSION");
    say(format!("{} {} Tagwire {version}", worker.rank().0, std::process::id()))?;

    let mut workloads = Workloads::new(worker);
    for order in BufReader::new(&driver).lines() {
        let order = order?;
        let (row, iterations) = order.rsplit_once(' ').context("an order has three words")?;
        let row = row.replace(' ', "-").parse().map_err(Error::msg)?;
        say(workloads.sample(row, iterations.parse()?).as_secs_f64().to_string())?;
    }
    Ok(())
}
