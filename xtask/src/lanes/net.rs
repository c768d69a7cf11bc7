//! Real processes in network namespaces joined by veth devices, with loss, partitions and odd MTUs.

use anyhow::{Context, Result};

use crate::shell;

/// The tests of each package: a test target, and what to select in it.
const TESTS: &[(&str, &str, &[&str])] = &[
    ("tagwire-usnic-btl", "sockets", &["namespaces::", "traffic::"]),
    ("tagwire-pml", "job", &["hosts::"]),
];

/// Runs its arguments as root in a network of their own, for any user who may make namespaces.
const ISOLATED: [&str; 3] = ["unshare", "--net", "--map-root-user"];

#[derive(Debug, clap::Args)]
pub(crate) struct Options {}

impl Options {
    pub(crate) fn run(self) -> Result<()> {
        let tools = [
            ("unshare", "util-linux"),
            ("ip", "iproute2"),
            ("tc", "iproute2"),
            ("nft", "nftables"),
        ];
        shell::require(&tools)?;
        shell::run(std::process::Command::new(ISOLATED[0]).args(&ISOLATED[1..]).arg("true"))
            .context("this lane needs the right to make user and network namespaces")?;

        let runner =
            [&ISOLATED[..], &["sh", "-ec", "ip link set lo up; exec \"$@\"", "lane"]].concat();
        for (package, target, filters) in TESTS {
            let mut cargo = shell::cargo();
            cargo.args(["test", "--package", package, "--test", target]);
            cargo.args(["--config", &format!("target.'cfg(all())'.runner = {runner:?}")]);
            shell::run(cargo.args(["--", "--include-ignored"]).args(*filters))?;
        }
        Ok(())
    }
}
