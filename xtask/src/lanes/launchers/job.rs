//! Starting a job under each launcher, and checking how it ended.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::peers::Peer;
use crate::shell;

/// Far longer than anything here takes.
const TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    Tagwire,
    Hydra,
    HydraPort,
    OpenMpi,
    SlurmPmi2,
    SlurmPmix,
}

impl Launcher {
    pub(super) const ALL: [Self; 6] = [
        Self::Tagwire,
        Self::Hydra,
        Self::HydraPort,
        Self::OpenMpi,
        Self::SlurmPmi2,
        Self::SlurmPmix,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Tagwire => "tagwire run",
            Self::Hydra => "hydra",
            Self::HydraPort => "hydra -pmi-port",
            Self::OpenMpi => "mpirun",
            Self::SlurmPmi2 => "srun --mpi=pmi2",
            Self::SlurmPmix => "srun --mpi=pmix",
        }
    }

    pub(super) fn protocol(self) -> &'static str {
        if matches!(self, Self::OpenMpi | Self::SlurmPmix) { "PMIx" } else { "PMI-1" }
    }

    /// The variable from which a wrapper script learns its rank.
    pub(super) fn rank_variable(self) -> &'static str {
        match self {
            Self::Tagwire | Self::Hydra | Self::SlurmPmi2 => "$PMI_RANK",
            Self::HydraPort => "$PMI_ID",
            Self::OpenMpi | Self::SlurmPmix => "$PMIX_RANK",
        }
    }
}

/// Where the launchers and our programs are.
#[derive(Debug)]
pub(super) struct Launchers<'a> {
    /// Cargo's folder for the profile in use.
    pub(super) built: PathBuf,
    pub(super) open_mpi: &'a Peer,
    pub(super) mpich: &'a Peer,
}

impl Launchers<'_> {
    pub(super) fn example(&self, name: &str) -> PathBuf {
        self.built.join("examples").join(name)
    }

    /// A command that starts `ranks` copies of the program that is added to it.
    pub(super) fn job(&self, launcher: Launcher, ranks: u32) -> Command {
        let (mut command, options): (_, &[&str]) = match launcher {
            Launcher::Tagwire => (Command::new(self.built.join("tagwire")), &["run"]),
            Launcher::Hydra => (self.mpich.launcher(), &[]),
            Launcher::HydraPort => (self.mpich.launcher(), &["-pmi-port"]),
            Launcher::OpenMpi => (self.open_mpi.launcher(), &["--oversubscribe"]),
            Launcher::SlurmPmi2 => (Command::new("srun"), &["--mpi=pmi2", "--kill-on-bad-exit"]),
            Launcher::SlurmPmix => (Command::new("srun"), &["--mpi=pmix", "--kill-on-bad-exit"]),
        };
        command.args(options).args(["-n", &ranks.to_string()]);
        command
    }
}

/// A command that ended by itself.
#[derive(Debug)]
pub(super) struct Finished {
    pub(super) status: Option<i32>,
    /// Both streams.
    pub(super) output: String,
    pub(super) elapsed: Duration,
}

impl Finished {
    /// Runs `command`, and fails if it hangs.
    pub(super) fn run(command: &Command) -> Result<Self> {
        // A file, since a daemon may hold a pipe open for ever.
        let log = tempfile::NamedTempFile::new()?;
        let mut timed = shell::limited(command, TIME_LIMIT);
        timed.stdin(Stdio::null()).stdout(log.as_file().try_clone()?);
        let start = Instant::now();
        let status = timed.stderr(log.as_file().try_clone()?).status()?.code();
        let elapsed = start.elapsed();
        let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        ensure!(elapsed < TIME_LIMIT, "{command:?} hung after printing:\n{output}");
        Ok(Self { status, output, elapsed })
    }

    /// Requires that `holds`, and otherwise shows what was `expected` beside what happened.
    pub(super) fn check(&self, holds: bool, expected: &str) -> Result<&Self> {
        let Self { status, output, .. } = self;
        ensure!(holds, "expected {expected}; the status was {status:?}, the output:\n{output}");
        Ok(self)
    }

    pub(super) fn exited_with(&self, status: i32) -> Result<&Self> {
        self.check(self.status == Some(status), &format!("status {status}"))
    }

    pub(super) fn failed(&self) -> Result<&Self> {
        self.check(self.status != Some(0), "a failure")
    }

    pub(super) fn printed(&self, text: &str) -> Result<&Self> {
        self.check(self.output.contains(text), &format!("{text:?}"))
    }

    /// The `name=NUMBER` that each of `ranks` printed.
    pub(super) fn each_rank(&self, name: &str, ranks: u32) -> Result<Vec<u64>> {
        let number = |word: &str| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok();
        let numbers: Vec<_> = self.output.split_whitespace().filter_map(number).collect();
        self.check(numbers.len() == ranks as usize, &format!("{name} from {ranks} ranks"))?;
        Ok(numbers)
    }

    /// Requires an all-to-all in which each of `ranks` checked so many `messages` from each.
    pub(super) fn verified(&self, ranks: u32, messages: u32) -> Result<()> {
        self.exited_with(0)?;
        (0..ranks).try_for_each(|rank| {
            self.printed(&format!("rank={rank} verified={} ", ranks * messages)).map(drop)
        })
    }
}

pub(super) fn wait_until(mut done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !done() {
        ensure!(start.elapsed() < TIME_LIMIT, "gave up after {TIME_LIMIT:?}");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
