//! Test lanes. A lane says what it is missing and fails rather than pass unrun.

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Lane {}

impl Lane {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
