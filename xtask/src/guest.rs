//! An emulated machine with Linux's software RDMA drivers. `rdma-guest.sh` does the work.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(crate) enum Devices {
    /// Soft-RoCE, as rxe0 on 192.0.2.1
    Rxe,
    /// Soft-iWARP, as siw0 on 198.51.100.1
    Siw,
    Both,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Guest {
    #[arg(long, value_enum, default_value = "both")]
    devices: Devices,
    /// Seconds from boot until the guest is stopped
    #[arg(long, default_value_t = 300)]
    timeout: u32,
    /// Runs as root, in this folder and environment. It sees the host's files; its writes are lost
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Guest {
    pub(crate) fn run(self) -> Result<()> {
        let error = command(self.devices, self.timeout).args(self.command).exec();
        Err(error).context("cannot start the guest")
    }
}

/// Boots the guest and runs the arguments still to be added. Its exit status is theirs.
pub(crate) fn command(devices: Devices, timeout: u32) -> Command {
    let mut command = Command::new("bash");
    command.arg(shell::root().join("xtask/rdma-guest.sh"));
    command.args([&format!("{devices:?}").to_lowercase(), "--"]);
    command.env("RDMA_GUEST_TIMEOUT", timeout.to_string());
    command
}
