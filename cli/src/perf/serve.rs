//! `tagwire perf --serve`: taking samples on the orders of `cargo xtask bench`.
//!
//! The top of `xtask/src/bench/workloads.c` describes the protocol. Here there is one more order,
//! "switches", which is answered with the last size before each change of protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use pml::Worker;

use super::comm::Mode;
use super::row::Row;
use super::switches;
use super::workloads::Workloads;

pub(super) fn serve(worker: &Worker<impl Mode>, socket: &Path) -> Result<()> {
    let driver = UnixStream::connect(socket)
        .with_context(|| format!("cannot connect to {}", socket.display()))?;
    let say = |line: String| (&driver).write_all((line + "\n").as_bytes());
    let version = env!("CARGO_PKG_VERSION");
    say(format!("{} {} Tagwire {version}", worker.rank().0, std::process::id()))?;

    let mut workloads = Workloads::new(worker);
    for order in BufReader::new(&driver).lines() {
        let order = order?;
        if order == "switches" {
            say(switches::find(worker)?.iter().map(|size| format!("{size} ")).collect())?;
            continue;
        }
        let (row, iterations) = order.rsplit_once(' ').context("an order has three words")?;
        let row: Row = row.replace(' ', "-").parse().map_err(Error::msg)?;
        ensure!(row.kind.runs_on(worker.size()), "{row} runs between two ranks");
        say(workloads.sample(row, iterations.parse()?).as_secs_f64().to_string())?;
    }
    Ok(())
}
