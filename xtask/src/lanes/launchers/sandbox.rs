//! The lane's own network, processes and host name, with a few more hosts on a bridge.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::slurm;
use crate::shell;

/// Names the scratch folder, and by being set says that we are inside.
const SCRATCH: &str = "XTASK_LAUNCHERS_SCRATCH";

/// The sandbox's own address on the bridge.
pub(super) const HEAD: &str = "192.0.2.1";
/// The other hosts. Each is a network namespace named after its address.
pub(super) const HOSTS: [&str; 3] = ["192.0.2.11", "192.0.2.12", "192.0.2.13"];

/// Takes the place of `rsh HOST COMMAND…`.
const REMOTE_SHELL: &str = r#"#!/bin/sh
host=$1
shift
exec ip netns exec "$host" sh -c "$*"
"#;

#[derive(Debug)]
pub(super) struct Sandbox {
    pub(super) scratch: PathBuf,
}

impl Sandbox {
    /// Repeats this process's command line in new namespaces.
    pub(super) fn run_again_inside() -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
        // The shell stays as process 1, to reap the daemons.
        unshare.args(["sh", "-c", r#""$@"; exit"#, "sh"]);
        unshare.arg(env::current_exe()?).args(env::args_os().skip(1));
        // The programs run with default settings, and not as part of a job that started us.
        for (name, _) in env::vars_os() {
            let ours = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
            if ["TAGWIRE_", "SLURM_", "PMI_", "PMIX_", "OMPI_"].iter().any(ours) {
                unshare.env_remove(name);
            }
        }
        unshare.env(SCRATCH, scratch.path()).env("TMPDIR", scratch.path());
        unshare.env("SLURM_CONF", scratch.path().join(slurm::SETTINGS_FILE));
        ensure!(unshare.status().context("cannot start unshare")?.success(), "the lane failed");
        Ok(())
    }

    /// Sets the sandbox up, if this process is in it.
    pub(super) fn current() -> Result<Option<Self>> {
        let Some(scratch) = env::var_os(SCRATCH) else { return Ok(None) };
        ensure!(std::os::unix::process::parent_id() == 1, "{SCRATCH} is for the lane to set");
        let run = |line: &str| {
            let mut words = line.split(' ');
            shell::run(Command::new(words.next().unwrap_or_default()).args(words))
        };
        run("hostname localhost")?;
        run("mount -t tmpfs tmpfs /run")?;
        run("ip link set lo up")?;
        run("ip link add hub up type bridge")?;
        run(&format!("ip address add {HEAD}/24 dev hub"))?;
        for (index, host) in HOSTS.iter().enumerate() {
            run(&format!("ip netns add {host}"))?;
            run(&format!("ip link add to{index} up master hub type veth peer eth0 netns {host}"))?;
            run(&format!("ip -n {host} address add {host}/24 dev eth0"))?;
            run(&format!("ip -n {host} link set eth0 up"))?;
            run(&format!("ip -n {host} link set lo up"))?;
        }
        let sandbox = Self { scratch: scratch.into() };
        fs::write(sandbox.remote_shell(), REMOTE_SHELL)?;
        fs::set_permissions(sandbox.remote_shell(), fs::Permissions::from_mode(0o755))?;
        Ok(Some(sandbox))
    }

    /// A program that runs a command on one of [`HOSTS`].
    pub(super) fn remote_shell(&self) -> PathBuf {
        self.scratch.join("remote-shell")
    }
}
