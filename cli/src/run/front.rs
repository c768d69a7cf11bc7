//! The process that the user started.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::Signal;

use super::signals::{self, Signals};
use super::{Job, descendants};

/// Starts the supervisor, relays signals to it, and returns its status.
pub(super) fn run(job: &Job) -> Result<ExitCode> {
    let mut signals = Signals::take_over().context("cannot watch for signals")?;
    descendants::adopt_orphans().context("cannot become the job's reaper")?;
    // A shell that replaced itself with us may have left children, which are no part of the job.
    let bystanders = descendants::children();

    let (lifeline, mut relay) = io::pipe().context("cannot make a pipe")?;
    fcntl_setfd(&lifeline, FdFlags::empty())?;
    let mut supervisor = Command::new(std::env::current_exe().context("cannot find tagwire")?);
    // Ranks can come back to our group only if they can name it.
    if super::ranks::process_group(None).is_some() {
        supervisor.process_group(0);
    }
    let mut supervisor = supervisor
        // Under the name `mpiexec`, this program would be another front.
        .arg0("tagwire")
        .args(["supervise", "--lifeline", &lifeline.as_raw_fd().to_string(), "--"])
        .args(&job.words)
        .spawn()
        .context("cannot start the job's supervisor")?;
    drop(lifeline);

    let status = loop {
        if let Some(status) = supervisor.try_wait()? {
            break status;
        }
        retry_on_intr(|| poll(&mut [PollFd::new(&signals, PollFlags::IN)], None))?;
        while let Some(arrival) = signals.next() {
            if arrival.signal != Signal::CHILD {
                // If the supervisor is gone, the next turn of the loop finds out.
                let _ = relay.write_all(&[arrival.signal.as_raw() as u8, arrival.typed.into()]);
            }
        }
    };
    descendants::kill_all(&bystanders);
    if let Some(signal) = status.signal() {
        bail!("the job's supervisor was killed by {}", signals::describe(signal));
    }
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
