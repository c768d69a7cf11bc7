//! The ranks' parent: it decides when the job ends, and with what status.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, RawFd};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, wait, waitpid};

use super::causes::{Causes, Failure};
use super::liveness::{self, Liveness};
use super::output::{Output, Pipes};
use super::pmi_server::{Event, Server};
use super::rank_table::RankTable;
use super::ranks::Spawner;
use super::signals::{self, Signals};
use super::terminator::{self, Terminator};
use super::{Job, descendants};

/// How often to look at the programs under wrapper scripts, whose ends send us no signal.
const WRAPPED_INTERVAL: Duration = Duration::from_secs(1);
/// How often to look at the ranks that may have failed first.
const SUSPECT_INTERVAL: Duration = Duration::from_millis(100);
/// The status of a job that has run out of time, as from the `timeout` command.
const TIMED_OUT: u8 = 124;

/// The arguments by which the front starts the supervisor.
#[derive(Debug, clap::Args)]
pub(crate) struct Supervise {
    /// A pipe that brings the front's signals, and closes when the front dies
    #[arg(long, value_parser = clap::value_parser!(RawFd).range(3..))]
    lifeline: RawFd,

    /// The front's own arguments
    #[arg(last = true)]
    words: Vec<OsString>,
}

impl Supervise {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // SAFETY: setting a descriptor's flags touches no memory, whatever the number.
        let open = unsafe { libc::fcntl(self.lifeline, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
        ensure!(open, "this command is internal to `tagwire run`");
        // SAFETY: it is open, and as nothing has been opened yet, it was inherited and has no
        // owner.
        let lifeline = unsafe { PipeReader::from_raw_fd(self.lifeline) };

        let job = Job::parse("tagwire run", &self.words);
        let mut supervisor = Supervisor::start(&job, lifeline)?;
        let supervised = supervisor.supervise();
        descendants::kill_all(&[]);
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
    /// A rank has failed. Those that began to leave before it have until the deadline to show that
    /// they failed first, and the others have been told to exit.
    Failing {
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
    rank_table: RankTable,
    causes: Causes,
    phase: Phase,
    /// When the job's time is up.
    time_limit: Option<Instant>,
    /// When to look next at the processes that `/proc` alone tells about.
    next_look: Option<Instant>,
    /// The ranks whose failures the user has not been told of.
    unreported: Vec<usize>,
    /// The ranks whose ends will fail the others' fences, should the job go on.
    gone: Vec<usize>,
    /// Whether a rank has asked to end the job.
    aborted: bool,
    terminator: Terminator,
    /// The status of a failure that is no rank's.
    status: Option<u8>,
}

impl<'a> Supervisor<'a> {
    fn start(job: &'a Job, lifeline: PipeReader) -> Result<Self> {
        let signals = Signals::take_over().context("cannot watch for signals")?;
        descendants::adopt_orphans().context("cannot become the job's reaper")?;
        let spawner = Spawner::new(job).context("cannot prepare the ranks")?;
        if job.options.report_bindings {
            spawner.report_bindings();
        }
        let time_limit = job.timeout.map(|timeout| Instant::now() + timeout);
        let mut pipes = Pipes::new(job.label()).context("cannot prepare for the ranks' output")?;
        let (mut server, mut rank_table) = (Server::new(job.ranks), RankTable::default());
        let started = (0..).zip(job.appnums()).try_for_each(|(rank, appnum)| {
            let spawned = spawner.spawn(rank, appnum, &mut pipes);
            let (pid, socket) = spawned.map_err(|error| spawner.explain(rank, appnum, &error))?;
            rank_table.add(pid);
            server.add(socket, appnum);
            Ok(())
        });
        if started.is_err() {
            // Half a job is of no use, and its processes may be what the next line lacks.
            descendants::kill_all(&[]);
            (server, rank_table) = (Server::new(job.ranks), RankTable::default());
        }
        let output = pipes.forward().context("cannot forward the ranks' output")?;
        let mut this = Self {
            job,
            lifeline: Some(lifeline),
            signals,
            server,
            output,
            rank_table,
            causes: Causes::new(job.ranks as usize),
            phase: Phase::Running,
            time_limit,
            next_look: None,
            unreported: Vec::new(),
            gone: Vec::new(),
            aborted: false,
            terminator: Terminator::default(),
            status: None,
        };
        if let Err((status, message)) = started {
            this.fail(status, message);
        }
        Ok(this)
    }

    /// Returns when every descendant has exited, or it is time to kill them.
    fn supervise(&mut self) -> io::Result<()> {
        while descendants::has_children() {
            if self.rank_table.is_empty() && matches!(self.phase, Phase::Running) {
                self.end();
            }
            self.enforce_time_limit();
            let Some(lifeline) = &self.lifeline else { break };
            let (ranks, sockets): (Vec<_>, Vec<_>) = self.server.sockets().unzip();
            let fds = [lifeline.as_fd(), self.signals.as_fd()].into_iter().chain(sockets);
            let Some(ready) = wait_for(fds, self.deadline())? else {
                if matches!(self.phase, Phase::Running | Phase::Failing { .. }) {
                    self.next_look = None;
                    self.look_at_processes();
                    self.decide_outcome();
                    continue;
                }
                self.overdue();
                break;
            };
            if ready[0] {
                self.read_lifeline();
            }
            let mut leaving = Vec::new();
            for (rank, _) in ranks.into_iter().zip(&ready[2..]).filter(|(_, ready)| **ready) {
                leaving.extend(self.serve(rank).then_some(rank));
            }
            while let Some(arrival) = ready[1].then(|| self.signals.next()).flatten() {
                match arrival.signal {
                    Signal::CHILD => self.reap(arrival.sender),
                    signal => self.pass_on(signal, false),
                }
            }
            self.order_departures(&leaving);
            self.decide_outcome();
        }
        Ok(())
    }

    /// Waits for the last output to be taken, unless the user or the time limit ended the job.
    fn finish(mut self) -> Result<ExitCode> {
        let status = self.causes.in_order().first().map(|(_, it)| it.status).or(self.status);
        self.output.close();
        let interrupted = matches!(self.phase, Phase::Interrupted { .. });
        let is_over = interrupted || self.status == Some(TIMED_OUT);
        let mut deadline = is_over.then(|| Instant::now() + self.job.grace());
        while let Some(lifeline) = &self.lifeline {
            match wait_for([self.output.as_fd(), lifeline.as_fd()], deadline)?.as_deref() {
                Some([true, _]) => {
                    self.output.join().context("cannot write the ranks' output")?;
                    return Ok(status.unwrap_or(0).into());
                }
                Some(_) if self.read_lifeline().is_some_and(signals::ends_the_job) => {
                    deadline =
                        deadline.into_iter().chain([Instant::now() + self.job.grace()]).min();
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(status.unwrap_or(1).into())
    }

    fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => self.next_look.into_iter().chain(self.time_limit).min(),
            Phase::Failing { .. } => self.next_look,
            Phase::Interrupted { deadline, .. } | Phase::Ending { deadline } => Some(deadline),
        }
    }

    fn enforce_time_limit(&mut self) {
        if let (Phase::Running, Some(timeout)) = (self.phase, self.job.timeout)
            && self.time_limit.is_some_and(|limit| limit <= Instant::now())
        {
            self.fail(TIMED_OUT, format_args!("the job has reached its time limit of {timeout:?}"));
            self.end();
        }
    }

    fn overdue(&mut self) {
        if let Phase::Interrupted { signal, .. } = self.phase
            && !self.rank_table.is_empty()
        {
            let (name, grace) = (signals::describe(signal.as_raw()), self.job.grace());
            let message = format!("killing the ranks that outlived {name} by {grace:?}");
            self.fail(signals::status(signal.as_raw()), message);
        }
    }

    fn read_lifeline(&mut self) -> Option<Signal> {
        let mut message = [0; 2];
        if self.lifeline.as_ref()?.read_exact(&mut message).is_err() {
            self.lifeline = None;
        }
        let [signal, typed] = message;
        Signal::from_named_raw(signal.into()).inspect(|&signal| self.pass_on(signal, typed != 0))
    }

    fn pass_on(&mut self, signal: Signal, already_delivered: bool) {
        match self.phase {
            _ if !signals::ends_the_job(signal) => {
                terminator::signal_ranks(&self.rank_table, signal)
            }
            Phase::Running => {
                let deadline = Instant::now() + self.job.grace();
                self.phase = Phase::Interrupted { signal, deadline };
                if !already_delivered {
                    terminator::signal_everyone(&self.rank_table, signal);
                }
            }
            // The user will not wait for a core dump.
            Phase::Failing { .. } => self.end(),
            Phase::Interrupted { .. } | Phase::Ending { .. } => {}
        }
    }

    /// Acts on what `rank` has sent, and returns whether it now waits for permission to leave.
    fn serve(&mut self, rank: usize) -> bool {
        let mut leaving = false;
        for event in self.server.serve(rank) {
            match event {
                Event::Violation(what) => self.output.note(format_args!("rank {rank} {what}")),
                Event::Joined(pid) => {
                    // The other ranks may still be waiting for the wrapper's previous program.
                    if self.job.ranks > 1 && self.rank_table.liveness(rank) != Liveness::Alive {
                        self.unfinalized(rank);
                    }
                    self.rank_table.join(rank, pid);
                    self.causes.rejoin(rank);
                }
                Event::Finalized => self.rank_table.finalize(rank),
                Event::Leaving { panicking } => {
                    leaving = true;
                    if panicking {
                        self.rank_table.set_panicking(rank);
                    }
                }
                Event::Abort { status, message } => {
                    self.record(rank, Failure::abort(status, &message));
                    self.aborted = true;
                }
            }
        }
        leaving
    }

    /// Reaps `first` before the rest, because a failure often makes other ranks fail, and `wait`
    /// returns children in the order of their birth.
    fn reap(&mut self, first: Option<Pid>) {
        let first = first.and_then(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
        let rest = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
        for (pid, status) in first.into_iter().chain(rest) {
            if let Some(rank) = self.rank_table.reaped(pid) {
                // An abort sent just before the exit comes first.
                if self.serve(rank) {
                    self.server.let_leave(rank);
                }
                match Failure::of(status) {
                    Some(failure) => self.record(rank, failure),
                    None => self.unfinalized(rank),
                }
                self.gone.push(rank);
            }
        }
    }

    /// Fails `rank`, whose program has ended, if that had joined the job and not finalized.
    fn unfinalized(&mut self, rank: usize) {
        // A rank may answer the user's signal by exiting at once.
        if self.rank_table.is_joined(rank) && !matches!(self.phase, Phase::Interrupted { .. }) {
            let panicked = self.rank_table.is_panicking(rank);
            self.record(rank, if panicked { Failure::panic() } else { Failure::unfinalized() });
        }
    }

    /// Counts a rank's first failure, unless our own signal may have caused it.
    fn record(&mut self, rank: usize, failure: Failure) {
        let counts = match self.phase {
            Phase::Running | Phase::Interrupted { .. } => !self.causes.has_failed(rank),
            Phase::Failing { .. } => self.causes.suspects().any(|suspect| suspect == rank),
            Phase::Ending { .. } => false,
        };
        if counts {
            self.causes.fail(rank, failure);
            self.unreported.push(rank);
        }
    }

    /// Places the ranks that are dying before those that are `leaving`, and then lets those go.
    fn order_departures(&mut self, leaving: &[usize]) {
        let is_needed = !leaving.is_empty() || !self.unreported.is_empty();
        if is_needed && matches!(self.phase, Phase::Running | Phase::Interrupted { .. }) {
            for (_, rank) in self.rank_table.running() {
                if !self.causes.has_left(rank) && self.rank_table.liveness(rank) != Liveness::Alive
                {
                    self.causes.leave(rank);
                }
            }
        }
        for &rank in leaving {
            self.causes.next_moment();
            self.causes.leave(rank);
            self.server.let_leave(rank);
        }
        self.causes.next_moment();
    }

    /// Acts on what only `/proc` can tell: the end of a wrapped program, or the state of a rank
    /// that may have failed first.
    fn look_at_processes(&mut self) {
        let Phase::Failing { deadline } = self.phase else {
            for rank in self.rank_table.exited_unfinalized(self.job.grace()) {
                self.unfinalized(rank);
                self.rank_table.finalize(rank);
                self.gone.push(rank);
            }
            return self.order_departures(&[]);
        };
        let suspects = self.suspects();
        if suspects.iter().any(|&rank| self.rank_table.liveness(rank) == Liveness::Dying) {
            // A core dump takes as long as it takes, and a wrapper's time starts after it.
            let deadline = Instant::now() + SUSPECT_INTERVAL + self.job.grace();
            self.phase = Phase::Failing { deadline };
        } else if deadline <= Instant::now() {
            for rank in suspects {
                match self.rank_table.child(rank).map(liveness::of) {
                    // It has only just ended, and its own status is about to be reaped.
                    Some(Liveness::Dead) => return,
                    _ if self.rank_table.is_panicking(rank) => self.unfinalized(rank),
                    _ if self.rank_table.liveness(rank) == Liveness::Dead => self.unfinalized(rank),
                    _ => {}
                }
            }
            self.end();
        }
    }

    /// Decides whether the job goes on, after all that has just been learnt.
    fn decide_outcome(&mut self) {
        let is_fatal = self.aborted || !(self.job.options.keep_going || self.unreported.is_empty());
        if is_fatal && matches!(self.phase, Phase::Running) {
            self.phase = Phase::Failing { deadline: Instant::now() + self.job.grace() };
            self.next_look = None;
            let suspects = self.suspects();
            self.terminator.terminate(&self.rank_table, &suspects);
        }
        let interval = match self.phase {
            Phase::Failing { .. } if self.suspects().is_empty() => return self.end(),
            Phase::Failing { .. } => Some(SUSPECT_INTERVAL),
            Phase::Ending { .. } => None,
            Phase::Running | Phase::Interrupted { .. } => {
                self.report(|_| true);
                self.gone.drain(..).for_each(|rank| self.server.exited(rank));
                (self.next_look.is_none() && self.rank_table.has_wrapped())
                    .then_some(WRAPPED_INTERVAL)
            }
        };
        self.next_look = self.next_look.or(interval.map(|interval| Instant::now() + interval));
    }

    /// The ranks that still run, and may turn out to have failed first.
    fn suspects(&self) -> Vec<usize> {
        self.causes.suspects().filter(|&rank| self.rank_table.child(rank).is_some()).collect()
    }

    /// Tells of the first failure that has not been told of yet, and of the `others` among the
    /// rest.
    fn report(&mut self, others: impl Fn(&Failure) -> bool) {
        if self.unreported.is_empty() {
            return;
        }
        let unreported = std::mem::take(&mut self.unreported);
        let failures = self.causes.in_order().into_iter().filter(|it| unreported.contains(&it.0));
        for (index, (rank, failure)) in failures.enumerate() {
            // Dying of the user's own signal is not worth reporting.
            let expected = matches!(self.phase, Phase::Interrupted { signal, .. }
                if failure.status == signals::status(signal.as_raw()));
            if !expected && (index == 0 || others(failure)) {
                self.output.note(format_args!("rank {rank} {}", failure.description));
            }
        }
    }

    fn fail(&mut self, status: u8, message: impl Display) {
        self.status.get_or_insert(status);
        self.output.note(message);
    }

    fn end(&mut self) {
        self.report(|failure| failure.adds_information);
        self.phase = Phase::Ending { deadline: Instant::now() + self.job.grace() };
        self.terminator.terminate(&self.rank_table, &[]);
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
