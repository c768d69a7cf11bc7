//! What to run, and how.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use super::binding::BindTo;

const DEFAULT_GRACE: u32 = 3;

/// A job for this host.
#[derive(Debug, clap::Args)]
pub(crate) struct Job {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) ranks: u32,

    /// Where ranks may run
    #[arg(long, value_enum, value_name = "WHAT", default_value_t)]
    pub(super) bind_to: BindTo,

    /// Let the other ranks carry on when one fails
    #[arg(long)]
    pub(super) keep_going: bool,

    /// How long ranks have to exit, once told to, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_GRACE)]
    grace: u32,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Job {
    /// Runs the job to its end and returns its status.
    ///
    /// Call it before starting any thread, or that thread would take the signals meant for the job.
    pub(crate) fn launch(&self) -> Result<ExitCode> {
        super::front::run(self)
    }

    pub(super) fn grace(&self) -> Duration {
        Duration::from_secs(self.grace.into())
    }

    /// The command line that parses back to this job.
    pub(super) fn to_arguments(&self) -> Vec<OsString> {
        let Self { ranks, bind_to, keep_going, grace, command } = self;
        let bind_to = bind_to.to_possible_value().expect("no choice is hidden");
        let mut options = vec![
            format!("--ranks={ranks}"),
            format!("--bind-to={}", bind_to.get_name()),
            format!("--grace={grace}"),
        ];
        options.extend(keep_going.then(|| "--keep-going".to_owned()));
        options.push("--".to_owned());
        options.into_iter().map(OsString::from).chain(command.iter().cloned()).collect()
    }
}
