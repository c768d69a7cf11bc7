//! The ranks' parent: it decides when the job ends, and with what status.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, RawFd};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait, waitpid};

use super::output::{Output, Pipes};
use super::pmi_server::{Event, Server};
use super::ranks::Spawner;
use super::signals::{self, Signals};
use super::{Job, family};

/// The arguments by which the front starts the supervisor.
#[derive(Debug, clap::Args)]
pub(crate) struct Supervise {
    /// A pipe that brings the front's signals, and closes when the front dies
    #[arg(long, value_parser = clap::value_parser!(RawFd).range(3..))]
    lifeline: RawFd,

    #[command(flatten)]
    job: Job,
}

impl Supervise {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // SAFETY: setting a descriptor's flags touches no memory, whatever the number.
        let open = unsafe { libc::fcntl(self.lifeline, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
        ensure!(open, "this command is internal to `tagwire run`");
        // SAFETY: it is open, and as nothing has been opened yet, it was inherited and has no owner.
        let lifeline = unsafe { PipeReader::from_raw_fd(self.lifeline) };

        let mut supervisor = Supervisor::start(&self.job, lifeline)?;
        let supervised = supervisor.supervise();
        family::kill_all(&[]);
        supervised?;
        supervisor.finish()
    }
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Running,
    /// The user sent a signal. The ranks' answers to it count.
    Interrupted {
        signal: Signal,
        deadline: Instant,
    },
    /// The status is settled, and whatever still runs has been told to exit.
    Ending {
        deadline: Instant,
    },
}

#[derive(Debug)]
struct Supervisor<'a> {
    job: &'a Job,
    /// `None` once the front has died.
    lifeline: Option<PipeReader>,
    signals: Signals,
    server: Server,
    output: Output,
    running: HashMap<Pid, usize>,
    phase: Phase,
    /// That of the first failure.
    status: Option<u8>,
}

impl<'a> Supervisor<'a> {
    fn start(job: &'a Job, lifeline: PipeReader) -> Result<Self> {
        let signals = Signals::take_over().context("cannot watch for signals")?;
        family::adopt_orphans().context("cannot become the job's reaper")?;
        let spawner = Spawner::new(job).context("cannot prepare the ranks")?;
        let mut pipes = Pipes::new().context("cannot prepare for the ranks' output")?;
        let (mut server, mut running) = (Server::new(job.ranks), HashMap::new());
        let started = (0..job.ranks).try_for_each(|rank| {
            let spawned = spawner.spawn(rank, &mut pipes);
            let (pid, socket) = spawned.map_err(|error| spawner.explain(rank, &error))?;
            running.insert(pid, rank as usize);
            server.add(socket);
            Ok(())
        });
        if started.is_err() {
            // Half a job is of no use, and its processes may be what the next line lacks.
            family::kill_all(&[]);
            running.clear();
        }
        let output = pipes.forward().context("cannot forward the ranks' output")?;
        let (lifeline, phase) = (Some(lifeline), Phase::Running);
        let mut this =
            Self { job, lifeline, signals, server, output, running, phase, status: None };
        if let Err((status, message)) = started {
            this.fail(status, message);
        }
        Ok(this)
    }

    /// Returns when every descendant has exited, or it is time to kill them.
    fn supervise(&mut self) -> io::Result<()> {
        while family::has_children() {
            if self.running.is_empty() && matches!(self.phase, Phase::Running) {
                self.end();
            }
            let Some(lifeline) = &self.lifeline else { break };
            let (ranks, sockets): (Vec<_>, Vec<_>) = self.server.sockets().unzip();
            let fds = [lifeline.as_fd(), self.signals.as_fd()].into_iter().chain(sockets);
            let Some(ready) = wait_for(fds, self.deadline())? else {
                self.overdue();
                break;
            };
            if ready[0] {
                self.hear_the_front();
            }
            for (rank, _) in ranks.into_iter().zip(&ready[2..]).filter(|(_, ready)| **ready) {
                self.serve(rank);
            }
            while let Some(arrival) = ready[1].then(|| self.signals.next()).flatten() {
                match arrival.signal {
                    Signal::CHILD => self.reap(arrival.sender),
                    signal => self.pass_on(signal, false),
                }
            }
        }
        Ok(())
    }

    /// Waits for the last output to be taken, unless the user has stopped waiting.
    fn finish(mut self) -> Result<ExitCode> {
        self.output.close();
        let interrupted = matches!(self.phase, Phase::Interrupted { .. });
        let mut deadline = interrupted.then(|| Instant::now() + self.job.grace());
        while let Some(lifeline) = &self.lifeline {
            match wait_for([self.output.as_fd(), lifeline.as_fd()], deadline)?.as_deref() {
                Some([true, _]) => {
                    self.output.join().context("cannot write the ranks' output")?;
                    return Ok(self.status.unwrap_or(0).into());
                }
                Some(_) if self.hear_the_front().is_some_and(signals::ends_the_job) => {
                    deadline.get_or_insert_with(|| Instant::now() + self.job.grace());
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(self.status.unwrap_or(1).into())
    }

    fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => None,
            Phase::Interrupted { deadline, .. } | Phase::Ending { deadline } => Some(deadline),
        }
    }

    fn overdue(&mut self) {
        if let Phase::Interrupted { signal, .. } = self.phase
            && !self.running.is_empty()
        {
            let (name, grace) = (signals::describe(signal.as_raw()), self.job.grace());
            let message = format!("killing the ranks that outlived {name} by {grace:?}");
            self.fail(signals::status(signal.as_raw()), message);
        }
    }

    fn hear_the_front(&mut self) -> Option<Signal> {
        let mut message = [0; 2];
        if self.lifeline.as_ref()?.read_exact(&mut message).is_err() {
            self.lifeline = None;
        }
        let [signal, typed] = message;
        Signal::from_named_raw(signal.into()).inspect(|&signal| self.pass_on(signal, typed != 0))
    }

    fn pass_on(&mut self, signal: Signal, already_delivered: bool) {
        if !signals::ends_the_job(signal) {
            send(signal, self.running.keys().copied());
        } else if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Interrupted { signal, deadline: Instant::now() + self.job.grace() };
            if !already_delivered {
                self.signal_everyone(signal);
            }
        }
    }

    fn serve(&mut self, rank: usize) {
        match self.server.serve(rank) {
            None => {}
            Some(Event::Violation(what)) => self.output.note(format_args!("rank {rank} {what}")),
            Some(Event::Abort { .. }) if matches!(self.phase, Phase::Ending { .. }) => {}
            Some(Event::Abort { status, message }) => {
                let colon = if message.is_empty() { "" } else { ": " };
                let note =
                    format!("rank {rank} aborted the job with status {status}{colon}{message}");
                self.fail(status, note);
                self.end();
            }
        }
    }

    /// Reaps `first` before the rest, because a failure often makes other ranks fail, and `wait`
    /// returns children in the order of their birth.
    fn reap(&mut self, first: Option<Pid>) {
        let first = first.and_then(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
        let rest = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
        for (pid, status) in first.into_iter().chain(rest) {
            if let Some(rank) = self.running.remove(&pid) {
                // An abort sent just before the exit comes first.
                self.serve(rank);
                self.exited(rank, status);
            }
        }
    }

    fn exited(&mut self, rank: usize, status: WaitStatus) {
        if matches!(self.phase, Phase::Ending { .. }) {
            return;
        }
        let failure = match (status.exit_status(), status.terminating_signal()) {
            (Some(code @ 1..), _) => Some((code as u8, format!("exited with status {code}"))),
            (_, Some(signal)) => {
                let how = format!("was killed by {}", signals::describe(signal));
                Some((signals::status(signal), how))
            }
            _ => None,
        };
        if let Some((status, how)) = failure {
            match self.phase {
                // Dying of the user's own signal is no news.
                Phase::Interrupted { signal, .. } if status == signals::status(signal.as_raw()) => {
                    self.status.get_or_insert(status);
                }
                _ => self.fail(status, format_args!("rank {rank} {how}")),
            }
            if !self.job.keep_going && matches!(self.phase, Phase::Running) {
                return self.end();
            }
        }
        self.server.exited(rank);
    }

    fn fail(&mut self, status: u8, message: impl Display) {
        self.status.get_or_insert(status);
        self.output.note(message);
    }

    fn end(&mut self) {
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Ending { deadline: Instant::now() + self.job.grace() };
            self.signal_everyone(Signal::TERM);
        }
    }

    /// Reaches the ranks' descendants too, since a rank is often a script around the real program.
    fn signal_everyone(&self, signal: Signal) {
        let others = family::descendants().into_iter().filter(|p| !self.running.contains_key(p));
        send(signal, self.running.keys().copied().chain(others));
    }
}

fn send(signal: Signal, processes: impl Iterator<Item = Pid>) {
    for pid in processes {
        // It may have exited already.
        let _ = kill_process(pid, signal);
    }
}

/// Sleeps until some of `fds` are readable and says which, or returns `None` at `deadline`.
fn wait_for<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> io::Result<Option<Vec<bool>>> {
    let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
    let mut fds: Vec<_> = fds.into_iter().map(watch).collect();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    let ready = retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let in_time = ready > 0 && left.is_none_or(|left| !left.is_zero());
    Ok(in_time.then(|| fds.iter().map(|fd| !fd.revents().is_empty()).collect()))
}
