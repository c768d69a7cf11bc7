//! The RDMA transport on real drivers: Soft-RoCE and Soft-iWARP in an emulator, or a device here.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::artifacts::Artifacts;
use crate::guest::{self, Devices};

/// Seconds until a guest counts as hung.
const TIMEOUT: u32 = 1800;

/// The programs to run: each one's package, kind of target and name.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("tagwire-verbs-btl", "--test", "verbs"),
    ("tagwire-pml", "--test", "job"),
    ("tagwire-verbs-btl", "--example", "pull"),
    ("tagwire", "--bin", "tagwire"),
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
        // With `--workspace`, this shares what `cargo test --workspace` builds.
        let targets = PROGRAMS.iter().flat_map(|&(_, kind, name)| [kind, name]);
        let built = Artifacts::build(targets.chain(["--workspace"]))?;
        let programs = PROGRAMS.iter().map(|(package, _, name)| built.program(package, name));
        let programs = programs.collect::<Result<Vec<_>>>()?;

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
