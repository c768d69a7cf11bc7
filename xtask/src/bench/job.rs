//! A contestant's ranks, started once and asleep between samples.
//!
//! The top of `workloads.c` describes the protocol.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::machine::Cores;
use super::row::Row;

/// How long a start-up or a sample may take before it counts as a hang.
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// How long a launcher gets to end, before SIGTERM and again before SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Job {
    launcher: Child,
    listener: UnixListener,
    /// Ranks leave when these close.
    ranks: BTreeMap<usize, BufReader<UnixStream>>,
    log: PathBuf,
    /// Holds the socket, where only this user can reach it.
    _folder: TempDir,
}

impl Job {
    /// Starts `command`, with its output going to `log`.
    pub(super) fn spawn(mut command: Command, log: &Path) -> Result<Job> {
        let folder = tempfile::Builder::new().prefix("tagwire-bench-").tempdir()?;
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot listen on {}", socket.display()))?;
        listener.set_nonblocking(true)?;
        let output = File::create(log)?;
        command.arg(socket).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let launcher = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        Ok(Job { launcher, listener, ranks: BTreeMap::new(), log: log.into(), _folder: folder })
    }

    /// Waits for the ranks and binds each to its core. Returns their library's name and version.
    pub(super) fn greet(&mut self, ranks: u32, cores: Cores) -> Result<String> {
        let library = self.try_greet(ranks, cores);
        library.with_context(|| format!("did not start (see {})", self.log.display()))
    }

    fn try_greet(&mut self, ranks: u32, cores: Cores) -> Result<String> {
        let mut library = String::new();
        for _ in 0..ranks {
            let mut stream = BufReader::new(self.accept()?);
            let hello = read_line(&mut stream)?;
            let [rank, pid, name] = hello.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                bail!("a rank said {hello:?}");
            };
            let rank: usize = rank.parse()?;
            for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
                let thread = thread?.file_name().to_string_lossy().parse()?;
                cores.bind(Pid::from_raw(thread), rank)?;
            }
            library = name.split_whitespace().collect::<Vec<_>>().join(" ");
            ensure!(self.ranks.insert(rank, stream).is_none(), "two ranks are number {rank}");
        }
        Ok(library)
    }

    fn accept(&mut self) -> Result<UnixStream> {
        let began = Instant::now();
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    stream.set_read_timeout(Some(TIME_LIMIT))?;
                    return Ok(stream);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(POLL),
                Err(error) => return Err(error.into()),
            }
            if let Some(status) = self.launcher.try_wait()? {
                bail!("its launcher ended with {status}");
            }
            ensure!(began.elapsed() < TIME_LIMIT, "no word from a rank in {TIME_LIMIT:?}");
        }
    }

    /// Runs `iterations` of `row`, and returns the time that rank 0 measured.
    pub(super) fn sample(&mut self, row: Row, iterations: u64) -> Result<Duration> {
        let seconds = self.ask(&format!("{} {} {iterations}", row.kind.name(), row.size))?;
        Ok(Duration::try_from_secs_f64(seconds.parse()?)?)
    }

    /// The last size before each of Tagwire's changes of protocol. Only `tagwire perf` can tell.
    pub(super) fn switches(&mut self) -> Result<Vec<usize>> {
        Ok(self.ask("switches")?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }

    /// Gives every rank `order`, and returns rank 0's answer once all have answered.
    fn ask(&mut self, order: &str) -> Result<String> {
        let line = format!("{order}\n");
        let mut exchange = || -> Result<String> {
            for rank in self.ranks.values_mut() {
                rank.get_mut().write_all(line.as_bytes())?;
            }
            let answers = self.ranks.values_mut().map(read_line).collect::<Result<Vec<_>>>()?;
            answers.into_iter().next().context("there are no ranks")
        };
        exchange().with_context(|| format!("`{order}` failed (see {})", self.log.display()))
    }

    /// Tells the ranks to leave, without waiting for them.
    pub(super) fn tell_to_exit(&mut self) {
        self.ranks.clear();
    }

    fn ends_in_time(&mut self) -> bool {
        let began = Instant::now();
        while matches!(self.launcher.try_wait(), Ok(None)) {
            if began.elapsed() > GRACE {
                return false;
            }
            sleep(POLL);
        }
        true
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.tell_to_exit();
        // A launcher passes SIGTERM on to its ranks, which it cannot do with SIGKILL.
        for signal in [Signal::TERM, Signal::KILL] {
            if self.ends_in_time() {
                return;
            }
            let _ = kill_process(Pid::from_child(&self.launcher), signal);
        }
        let _ = self.launcher.wait();
    }
}

fn read_line(rank: &mut BufReader<UnixStream>) -> Result<String> {
    let mut line = String::new();
    match rank.read_line(&mut line) {
        Ok(0) => bail!("a rank ended"),
        Ok(_) => Ok(line.trim_end().into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("no answer in {TIME_LIMIT:?}"),
        Err(error) => Err(error.into()),
    }
}
