//! What is measured, on whom, and against which targets.

use anyhow::{Error, Result};

use super::programs::Program;
use super::row::Row;
use super::udp;
use crate::peers::Family;

pub(super) const SUITES: &[Suite] =
    &[SHARED_MEMORY, udp::LOOPBACK, udp::BATCH_LOSS, udp::DATAGRAM_LOSS, udp::RAILS];

const SHARED_MEMORY: Suite = Suite {
    name: "sm",
    title: "Shared memory",
    wrapper: &[],
    rank_wrapper: &[],
    contestants: &[
        Contestant { name: "tagwire", program: Program::Perf, env: &[("TAGWIRE_BTL", "sm")] },
        Contestant { name: "tagwire-mpi", program: Program::Mpi, env: &[("TAGWIRE_BTL", "sm")] },
        Contestant {
            name: "ob1",
            program: Program::Peer(Family::OpenMpi),
            // By exclusion, because the shared-memory transport's name depends on the version.
            env: &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "^tcp,ofi,openib,smcuda,uct,usnic")],
        },
        Contestant {
            name: "ucx",
            program: Program::Peer(Family::OpenMpi),
            // Open MPI declines UCX on a host with no RDMA device unless told "any".
            env: &[
                ("OMPI_MCA_pml", "ucx"),
                ("OMPI_MCA_pml_ucx_tls", "any"),
                ("OMPI_MCA_pml_ucx_devices", "any"),
                ("UCX_TLS", "sm,self"),
            ],
        },
        Contestant {
            name: "mpich",
            program: Program::Peer(Family::Mpich),
            env: &[("UCX_TLS", "sm,self")],
        },
        Contestant {
            name: "mpich-ucx",
            program: Program::Peer(Family::Mpich),
            // UCX's shared memory and matching in place of MPICH's own.
            env: &[
                ("MPIR_CVAR_CH4_NETMOD", "ucx"),
                ("MPIR_CVAR_NOLOCAL", "1"),
                ("UCX_TLS", "sm,self"),
            ],
        },
    ],
    targets: &[
        Target { rows: &["lat-8"], ratio: 0.9 },
        Target { rows: &["lat-1K"], ratio: 0.9 },
        Target { rows: &["lat-8K"], ratio: 0.9 },
        // A library cannot tell these two uses apart, and no method wins both.
        Target { rows: &["lat-64K", "touch-64K"], ratio: 1.0 },
        Target { rows: &["touch-1M"], ratio: 0.8 },
        Target { rows: &["rate-8"], ratio: 2.0 },
        Target { rows: &["bw-64K"], ratio: 1.3 },
        Target { rows: &["bw-4M"], ratio: 1.5 },
        Target { rows: &["deep-4096"], ratio: 0.8 },
    ],
    other_rows: &["lat-128", "lat-512K", "lat-4M", "bw-128", "bw-1K", "bw-8K", "bw-512K"],
};

/// One kind of link, and everyone who can use it.
pub(super) struct Suite {
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    /// A command that runs its arguments in the suite's surroundings, such as a network namespace.
    pub(super) wrapper: &'static [&'static str],
    /// The same for each rank on its own.
    pub(super) rank_wrapper: &'static [&'static str],
    /// The targets apply to the first.
    pub(super) contestants: &'static [Contestant],
    pub(super) targets: &'static [Target],
    /// Rows with no target, which fill in the plot.
    pub(super) other_rows: &'static [&'static str],
}

/// A library with its settings.
pub(super) struct Contestant {
    pub(super) name: &'static str,
    pub(super) program: Program,
    pub(super) env: &'static [(&'static str, &'static str)],
}

/// A bound on Tagwire's figure over the best peer's: the most for a time, the least for a rate.
pub(super) struct Target {
    /// Of several rows, the geometric mean counts.
    pub(super) rows: &'static [&'static str],
    pub(super) ratio: f64,
}

impl Suite {
    /// The rows that `names` ask for, in order. No name means all of the suite's own.
    pub(super) fn select(&self, names: &[String]) -> Result<Vec<Row>> {
        let own = self.targets.iter().flat_map(|target| target.rows).chain(self.other_rows);
        let own = own.map(|name| name.parse().map_err(Error::msg)).collect::<Result<Vec<Row>>>()?;
        let mut rows = if names.is_empty() { own.clone() } else { Vec::new() };
        for name in names.iter().filter(|name| !name.is_empty()) {
            match name.parse() {
                Ok(row) => rows.push(row),
                Err(_) if format!("{name}-1").parse::<Row>().is_ok() => {
                    rows.extend(
                        own.iter().filter(|row| row.kind.name().eq_ignore_ascii_case(name)),
                    );
                }
                Err(error) => return Err(Error::msg(error)),
            }
        }
        rows.sort();
        rows.dedup();
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_names_rows_as_the_report_prints_them() {
        for suite in SUITES {
            let rows: Vec<_> = suite.select(&[]).unwrap().iter().map(Row::to_string).collect();
            for name in suite.targets.iter().flat_map(|target| target.rows) {
                assert!(rows.iter().any(|row| row == name), "{name} in {}", suite.name);
            }
        }
    }

    #[test]
    fn rows_are_chosen_by_name_or_by_kind() {
        let names = ["bw-3k", "touch", "touch-1M"].map(String::from);
        let rows = SHARED_MEMORY.select(&names).unwrap();
        assert!(rows.iter().map(Row::to_string).eq(["touch-64K", "touch-1M", "bw-3K"]));
        assert!(SHARED_MEMORY.select(&["latency".into()]).is_err());
    }
}
