//! A contestant's two ranks, started once and asleep between samples.
//!
//! The top of `workloads.c` describes the protocol.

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
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a launcher gets to end, before each harder measure.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Job {
    launcher: Child,
    listener: UnixListener,
    /// In rank order. Ranks leave when these close.
    ranks: Vec<BufReader<UnixStream>>,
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
        Ok(Job { launcher, listener, ranks: Vec::new(), log: log.into(), _folder: folder })
    }

    /// Waits for both ranks and binds each to its core. Returns their library's name and version.
    pub(super) fn greet(&mut self, cores: Cores) -> Result<String> {
        self.try_greet(cores).with_context(|| format!("did not start (see {})", self.log.display()))
    }

    fn try_greet(&mut self, cores: Cores) -> Result<String> {
        let mut library = String::new();
        for _ in 0..2 {
            let mut stream = BufReader::new(self.accept()?);
            let hello = read_line(&mut stream)?;
            let [rank @ ("0" | "1"), pid, name] = hello.splitn(3, ' ').collect::<Vec<_>>()[..]
            else {
                bail!("a rank said {hello:?}");
            };
            let rank: usize = rank.parse()?;
            for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
                let thread = thread?.file_name().to_string_lossy().parse()?;
                cores.bind(Pid::from_raw(thread), rank)?;
            }
            library = name.split_whitespace().collect::<Vec<_>>().join(" ");
            self.ranks.insert(rank.min(self.ranks.len()), stream);
        }
        Ok(library)
    }

    fn accept(&mut self) -> Result<UnixStream> {
        let began = Instant::now();
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    stream.set_read_timeout(Some(PATIENCE))?;
                    return Ok(stream);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(POLL),
                Err(error) => return Err(error.into()),
            }
            if let Some(status) = self.launcher.try_wait()? {
                bail!("its launcher ended with {status}");
            }
            ensure!(began.elapsed() < PATIENCE, "no word from a rank in {PATIENCE:?}");
        }
    }

    /// Runs `iterations` of `row`, and returns the time that rank 0 measured.
    pub(super) fn sample(&mut self, row: Row, iterations: u64) -> Result<Duration> {
        let order = format!("{} {} {iterations}\n", row.kind.name(), row.size);
        let mut exchange = || -> Result<Duration> {
            for rank in &mut self.ranks {
                rank.get_mut().write_all(order.as_bytes())?;
            }
            let answers = self.ranks.iter_mut().map(read_line).collect::<Result<Vec<_>>>()?;
            Ok(Duration::try_from_secs_f64(answers[0].parse()?)?)
        };
        exchange().with_context(|| format!("{row} failed (see {})", self.log.display()))
    }

    /// Tells the ranks to leave, without waiting for them.
    pub(super) fn dismiss(&mut self) {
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
        self.dismiss();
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
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("no answer in {PATIENCE:?}"),
        Err(error) => Err(error.into()),
    }
}
