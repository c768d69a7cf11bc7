//! Starting the ranks.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::sockopt::set_socket_passcred;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getpid, getppid, getrlimit, set_parent_process_death_signal,
    setpgid, setrlimit,
};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::output::Pipes;
use super::{Job, binding, signals};

#[derive(Debug)]
pub(super) struct Spawner<'a> {
    job: &'a Job,
    cpus: Vec<CpuSet>,
    /// The front's process group. If it has no number here, this process has stayed in it.
    group: Option<Pid>,
    /// The user's limit on open files, which the ranks get back.
    open_files: Rlimit,
    /// What a launcher around this one has set, and would lead the ranks into its job.
    outer_variables: Vec<OsString>,
}

/// Whether a launcher sets `name` to place a process in its job, as opposed to a user's setting.
fn places_a_rank(name: &str) -> bool {
    const NAMES: [&str; 8] = [
        "PMI_PORT",
        "PMI_ID",
        "PMI_JOBID",
        "PMI_KVSNAME",
        "PMI_SPAWNED",
        "PMIX_NAMESPACE",
        "PMIX_RANK",
        "PMIX_ID",
    ];
    const PREFIXES: [&str; 2] = ["PMIX_SERVER_URI", "OMPI_COMM_WORLD_"];
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// As in Open MPI, a bare `name` that is not on the `path` may be in the working `directory`.
fn locate(name: &OsStr, path: &OsStr, directory: &Path) -> PathBuf {
    let is_in = |folder: PathBuf| directory.join(folder).join(name).is_file();
    let is_bare = !name.as_encoded_bytes().contains(&b'/');
    let is_local = is_bare && is_in(".".into()) && !std::env::split_paths(path).any(is_in);
    if is_local { Path::new(".").join(name) } else { name.into() }
}

/// The group of `process`, or else of this one, unless it lies outside our PID namespace.
pub(super) fn process_group(process: Option<Pid>) -> Option<Pid> {
    // Not through rustix, whose process ids cannot be the 0 that stands for "no number here".
    let group = nix::unistd::getpgid(Some(nix::unistd::Pid::from_raw(Pid::as_raw(process))));
    Pid::from_raw(group.ok()?.as_raw())
}

impl<'a> Spawner<'a> {
    /// Also lifts this process's limit on open files, since it holds up to three for each rank.
    pub(super) fn new(job: &'a Job) -> Result<Self> {
        let open_files = getrlimit(Resource::Nofile);
        // If that is refused, the job may still fit; if it does not, `spawn` says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
        let cpus = job.binding.plan(job.ranks)?;
        let names = std::env::vars_os().map(|(name, _)| name);
        let outer_variables =
            names.filter(|name| name.to_str().is_some_and(places_a_rank)).collect();
        Ok(Self { job, cpus, group: process_group(getppid()), open_files, outer_variables })
    }

    /// Says on standard error where each rank will run.
    pub(super) fn report_bindings(&self) {
        for rank in 0..self.job.ranks as usize {
            let line = match self.cpus.get(rank).map(binding::describe) {
                Some(cpus) => format!("tagwire: rank {rank} is bound to CPUs {cpus}\n"),
                None => format!("tagwire: rank {rank} is not bound\n"),
            };
            // The job can run even if nobody reads this.
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }

    /// Starts `rank`, and returns its process and our end of its PMI connection.
    pub(super) fn spawn(
        &self,
        rank: u32,
        appnum: usize,
        output: &mut Pipes,
    ) -> io::Result<(Pid, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // Each request then names its sender, which under a wrapper script is not the rank itself.
        set_socket_passcred(&ours, true)?;
        // Our copy closes before the next rank starts, so only this rank inherits it.
        fcntl_setfd(&theirs, FdFlags::empty())?;

        let mut command = self.command(appnum);
        command.env("PMI_FD", theirs.as_raw_fd().to_string());
        // Hydra's names for a rank's place on its host, which wrapper scripts use to pick a device.
        for (name, number) in [
            ("PMI_RANK", rank),
            ("PMI_SIZE", self.job.ranks),
            ("MPI_LOCALRANKID", rank),
            ("MPI_LOCALNRANKS", self.job.ranks),
        ] {
            command.env(name, number.to_string());
        }
        if rank != 0 {
            command.stdin(Stdio::null());
        }
        output.attach(rank, &mut command)?;

        let Self { group, open_files, .. } = *self;
        let (supervisor, cpus) = (getpid(), self.cpus.get(rank as usize).copied());
        let prepare = move || {
            // The last resort, should the front and the supervisor be killed together.
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(supervisor) {
                return Err(Errno::SRCH.into());
            }
            if group.is_some() {
                setpgid(None, group)?;
            }
            setrlimit(Resource::Nofile, open_files)?;
            if let Some(cpus) = &cpus {
                sched_setaffinity(None, cpus)?;
            }
            signals::unblock_all();
            Ok(())
        };
        // SAFETY: `prepare` makes system calls only; it neither allocates nor locks.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok((Pid::from_child(&child), ours))
    }

    /// A program with the arguments, variables and working directory that the user gave it.
    fn command(&self, appnum: usize) -> Command {
        let program = &self.job.programs[appnum];
        let variables = self.job.variables(appnum);
        let variables: Vec<_> =
            variables.filter_map(|it| Some((&it.name, it.value.as_ref()?))).collect();
        let path = variables.iter().rfind(|(name, _)| *name == "PATH");
        let path = path.map(|&(_, value)| value.clone()).or_else(|| std::env::var_os("PATH"));
        let directory = program.wdir.as_deref().unwrap_or(Path::new("."));

        let mut command =
            Command::new(locate(&program.command[0], &path.unwrap_or_default(), directory));
        command.args(&program.command[1..]);
        if program.wdir.is_some() {
            command.current_dir(directory).env("PWD", directory);
        }
        for name in &self.outer_variables {
            command.env_remove(name);
        }
        command.envs(variables);
        command
    }

    /// Explains why `rank` did not start, with the status that a shell would give.
    pub(super) fn explain(&self, rank: u32, appnum: usize, error: &io::Error) -> (u8, String) {
        let program = self.job.programs[appnum].command[0].display();
        let (status, advice) = match Errno::from_io_error(error) {
            Some(Errno::NOENT) => (127, ""),
            Some(Errno::MFILE) => {
                (1, "; the launcher needs three for each rank: raise `ulimit -n`")
            }
            Some(Errno::AGAIN) => (1, "; start fewer ranks, or raise `ulimit -u`"),
            _ => (126, ""),
        };
        (status, format!("cannot start {program} as rank {rank}: {error}{advice}"))
    }
}
