//! The RDMA transport on real drivers: Soft-RoCE and Soft-iWARP in an emulator, or a device here.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::guest::{self, Devices};
use crate::shell;

/// Seconds until a guest counts as hung.
const TIMEOUT: u32 = 1800;

/// The programs to run: each one's kind of target, name and folder.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("--test", "verbs", "verbs-btl"),
    ("--test", "job", "pml"),
    ("--example", "pull", "verbs-btl"),
    ("--bin", "tagwire", "cli"),
];

/// Takes the programs, then the devices. `$SKIP` has further options for the tests.
const SCRIPT: &str = r#"
transport=$1 stack=$2 example=$3 tagwire=$4
shift 4
for device; do
    echo "== $device"
    export TEST_RDMA_DEVICE=$device
    "$example" "$device"
    "$transport" --include-ignored --skip model --skip device_memory $SKIP
    "$stack" --include-ignored verbs $SKIP
    # This shows that it runs. An emulator's figures mean nothing.
    TAGWIRE_BTL=verbs TAGWIRE_IF_INCLUDE=$device "$tagwire" perf --no-progress --rows lat-8,lat-64K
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
        let programs = build()?;
        let (mut command, skip, devices) = match &self.device {
            Some(device) => (Command::new("env"), "--skip in_the_guest", vec![device.as_str()]),
            None => (guest::command(Devices::Both, TIMEOUT), "", vec!["rxe0", "siw0"]),
        };
        if std::env::var_os("TEST_PATIENCE").is_none() {
            command.env("TEST_PATIENCE", "3");
        }
        command.env("SKIP", skip).args(["sh", "-ec", SCRIPT, "lane"]).args(programs).args(devices);
        ensure!(command.status()?.success(), "the RDMA lane failed");
        Ok(())
    }
}

/// Builds [`PROGRAMS`], sharing what `cargo test --workspace` builds, and returns their paths.
fn build() -> Result<Vec<String>> {
    let mut cargo = shell::cargo();
    cargo.args(["build", "--workspace", "--message-format=json-render-diagnostics"]);
    let report = shell::read(cargo.args(PROGRAMS.iter().flat_map(|(kind, name, _)| [kind, name])))?;
    let built: Vec<Value> = report.lines().filter_map(|line| line.parse().ok()).collect();
    let path = |&(_, name, folder): &(_, &str, &str)| {
        let manifest = shell::root().join(folder).join("Cargo.toml");
        let is_it = |it: &&Value| {
            it["target"]["name"] == name && it["manifest_path"].as_str() == manifest.to_str()
        };
        let found = built.iter().filter(is_it).find_map(|it| it["executable"].as_str());
        found.map(str::to_owned).with_context(|| format!("cargo built no {name} in {folder}"))
    };
    PROGRAMS.iter().map(path).collect()
}
