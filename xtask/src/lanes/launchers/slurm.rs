//! A cluster of one node, which ends with the sandbox.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::job::{Finished, wait_until};
use super::sandbox::Sandbox;

/// No authentication, because only the sandbox can reach the ports.
const SETTINGS: &str = "\
ClusterName=lane
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation=SCRATCH/state
SlurmdSpoolDir=SCRATCH/spool
TmpFS=SCRATCH
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=64
PartitionName=lane Nodes=localhost Default=YES
";

#[derive(Debug)]
pub(super) struct Slurm {
    settings: PathBuf,
}

impl Slurm {
    pub(super) fn start(sandbox: &Sandbox) -> Result<Self> {
        let scratch =
            sandbox.scratch.to_str().context("the temporary folder's name is not text")?;
        let slurm = Self { settings: Path::new(scratch).join("slurm.conf") };
        fs::write(&slurm.settings, SETTINGS.replace("SCRATCH", scratch))?;
        let log_path = sandbox.scratch.join("slurm.log");
        let log = File::create(&log_path)?;
        for daemon in ["slurmctld", "slurmd"] {
            let mut command = slurm.command(daemon);
            command.arg("-D").stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
            command.spawn().with_context(|| format!("cannot start {daemon}"))?;
        }
        let mut state = slurm.command("sinfo");
        state.args(["--noheader", "--format=%T"]);
        wait_until(|| Finished::run(&state).is_ok_and(|sinfo| sinfo.output.trim() == "idle"))
            .with_context(|| {
                format!(
                    "Slurm did not start:\n{}",
                    fs::read_to_string(log_path).unwrap_or_default()
                )
            })?;
        Ok(slurm)
    }

    /// One of Slurm's commands, pointed at this cluster.
    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("SLURM_CONF", &self.settings);
        command
    }
}
