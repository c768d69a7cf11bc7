//! Real processes in network namespaces joined by veth devices, with loss, partitions and odd MTUs.

use std::process::Command;

use anyhow::{Context, Result};

use super::selection::Selection;
use crate::shell;

const TESTS: [Selection; 3] = [
    Selection {
        package: "tagwire-usnic-btl",
        target: "sockets",
        filters: &["namespaces::", "traffic::"],
    },
    Selection { package: "tagwire-pml", target: "job", filters: &["hosts::"] },
    Selection { package: "tagwire-coll", target: "job", filters: &["hosts::"] },
];

/// Runs its arguments as root in a network of their own, for any user who may make namespaces.
const ISOLATED: [&str; 3] = ["unshare", "--net", "--map-root-user"];

pub(super) fn run() -> Result<()> {
    let tools =
        [("unshare", "util-linux"), ("ip", "iproute2"), ("tc", "iproute2"), ("nft", "nftables")];
    shell::require(&tools)?;
    shell::run(Command::new(ISOLATED[0]).args(&ISOLATED[1..]).arg("true"))
        .context("this lane needs the right to make user and network namespaces")?;

    let runner = [&ISOLATED[..], &["sh", "-ec", "ip link set lo up; exec \"$@\"", "lane"]].concat();
    TESTS.iter().try_for_each(|tests| tests.run_under(&runner))
}
