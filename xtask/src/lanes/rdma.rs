//! The RDMA transport on real drivers: Soft-RoCE and Soft-iWARP in an emulator, or a device here.

use std::process::Command;

use anyhow::{Context, Result};

use crate::guest::{self, Devices};
use crate::shell;

/// Seconds for one boot. It only ends a guest that hangs.
const TIMEOUT: u32 = 1800;

/// Takes the programs, then a word of the names of tests to skip, then the devices.
const SCRIPT: &str = r#"
transport=$1 stack=$2 example=$3 tagwire=$4 skip=$5
shift 5
for device; do
    echo "== $device"
    export TEST_RDMA_DEVICE=$device
    "$example" "$device"
    "$transport" --include-ignored --skip model --skip device_memory --skip "$skip"
    "$stack" --include-ignored verbs --skip "$skip"
done
"#;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Test this device of this host, such as mlx5_0, instead of booting the emulator
    #[arg(long)]
    device: Option<String>,
}

impl Options {
    pub(crate) fn run(self) -> Result<()> {
        let programs = [
            build(&["test", "--no-run", "-p", "tagwire-verbs-btl", "--test", "verbs"])?,
            build(&["test", "--no-run", "-p", "tagwire-pml", "--test", "job"])?,
            build(&["build", "-p", "tagwire-verbs-btl", "--example", "pull"])?,
            build(&["build", "-p", "tagwire", "--bin", "tagwire"])?,
        ];
        let (mut command, rest) = match &self.device {
            Some(device) => (Command::new("env"), vec!["in_the_guest", device]),
            None => {
                let mut guest = guest::command(Devices::Both, TIMEOUT);
                if std::env::var_os("TEST_PATIENCE").is_none() {
                    guest.env("TEST_PATIENCE", "3");
                }
                (guest, vec!["no test has this name", "rxe0", "siw0"])
            }
        };
        let status = command.args(["sh", "-ec", SCRIPT, "lane"]).args(programs).args(rest).status();
        anyhow::ensure!(status?.success(), "the RDMA lane failed");
        Ok(())
    }
}

/// Runs cargo with `arguments` that select one program, and returns its path.
fn build(arguments: &[&str]) -> Result<String> {
    let mut cargo = shell::cargo();
    let report =
        shell::read(cargo.args(arguments).arg("--message-format=json-render-diagnostics"))?;
    let messages = report.lines().filter_map(|line| serde_json::from_str(line).ok());
    let mut paths =
        messages.filter_map(|it: serde_json::Value| Some(it["executable"].as_str()?.to_owned()));
    paths.next_back().context("cargo built no program")
}
