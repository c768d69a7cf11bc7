//! `tagwire info`: what this host offers, and the settings in force.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use pml::{Builder, Component, Rank, Setting};

#[derive(Debug, clap::Args)]
pub(crate) struct Info {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

#[derive(Debug, serde::Serialize)]
struct Report<'a> {
    version: &'static str,
    components: &'a [Component],
    settings: Vec<Setting>,
}

impl Info {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let builder = Builder::from_env()?;
        let settings = builder.settings();
        // A job of one opens no transport, so pose as the first rank of two.
        let opened = builder.open(Rank(0), 2)?;
        let report = Report {
            version: env!("CARGO_PKG_VERSION"),
            components: &opened.components(),
            settings,
        };

        let out = &mut io::stdout().lock();
        let printed = match self.json {
            true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?),
            false => report.print(out),
        };
        match printed {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}

impl Report<'_> {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "Tagwire {}\n\nTransports and devices", self.version)?;
        let width = self.components.iter().map(|it| it.name.len()).max().unwrap_or(0);
        for Component { family, name, enabled, note, .. } in self.components {
            let state = if *enabled { "on" } else { "off" };
            let line = format!("  {family:<6} {name:<width$}  {state:<3}  {note}");
            writeln!(out, "{}", line.trim_end())?;
        }
        writeln!(out, "\nSettings")?;
        for Setting { variable, value, description, choices, .. } in &self.settings {
            writeln!(out, "  {variable}={value}\n      {description}\n      Takes {choices}.")?;
        }
        Ok(())
    }
}
