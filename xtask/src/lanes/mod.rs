//! Test lanes. A lane says what it is missing and fails rather than pass unrun.

mod launchers;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Lane {
    /// Programs under Hydra, Open MPI's launcher and Slurm (needs root)
    Launchers(launchers::Options),
}

impl Lane {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Launchers(options) => options.run(),
        }
    }
}
