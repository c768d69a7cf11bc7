//! What to run, and how.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};

use super::binding::{BindTo, Binding};
use super::options::{Options, Program, Segment, Variable};
use super::output::Label;
use super::syntax;

/// A job for this host.
#[derive(Debug)]
pub(crate) struct Job {
    /// The command line, from which the supervisor makes the same job.
    pub(super) words: Vec<OsString>,
    pub(super) options: Options,
    pub(super) programs: Vec<Program>,
    /// The ranks of all programs together.
    pub(super) ranks: u32,
    pub(super) binding: Binding,
    pub(super) timeout: Option<Duration>,
}

impl Job {
    /// Reads the `words` that follow the launcher's `name`. It exits if they are wrong, or ask for
    /// the help or the version.
    pub(crate) fn parse(name: &str, words: &[OsString]) -> Self {
        let mut command =
            Segment::command().bin_name(name).display_name(format!("{name} (Tagwire)"));
        command.build();
        Self::try_parse(&command, words).unwrap_or_else(|error| error.format(&mut command).exit())
    }

    fn try_parse(command: &clap::Command, words: &[OsString]) -> Result<Self, clap::Error> {
        let invalid = |message| clap::Error::raw(ErrorKind::InvalidValue, message);
        let (mut options, mut programs) = (None, Vec::<Program>::new());
        for words in syntax::segments(command, words).map_err(invalid)? {
            let matches = command.clone().try_get_matches_from(words)?;
            let segment = Segment::from_arg_matches(&matches)?;
            options.get_or_insert(segment.options);
            programs.push(segment.program);
        }
        let options = options.expect("a command line has at least one segment");

        for program in programs.iter_mut().filter(|program| program.ranks.is_none()) {
            program.ranks = match options.map_by.and_then(|it| it.per_part) {
                Some((ranks, true)) => Some(ranks),
                Some(_) => return Err(invalid("that `--map-by` needs `-n N` too".to_owned())),
                None => options.ppn,
            };
        }
        let ranks = programs.iter().try_fold(0_u32, |sum, it| sum.checked_add(it.ranks()));
        let ranks = ranks.ok_or_else(|| invalid("the programs have too many ranks".to_owned()))?;
        let cores_per_rank = options.cores_per_rank.or(options.map_by.and_then(|it| it.cores));
        // One hardware thread for each rank is what that binding gives anyway.
        let cores_per_rank =
            cores_per_rank.filter(|&it| (it, options.bind_to) != (1, BindTo::Hwthread));
        if cores_per_rank.is_some() && !matches!(options.bind_to, BindTo::Auto | BindTo::Core) {
            let message = "a number of cores for each rank needs `--bind-to auto` or `core`";
            return Err(invalid(message.to_owned()));
        }
        let binding = Binding { to: options.bind_to, cores_per_rank };
        let timeout = timeout(options.timeout).map_err(invalid)?;
        Ok(Self { words: words.to_vec(), options, programs, ranks, binding, timeout })
    }

    /// Runs the job to its end and returns its status.
    ///
    /// Call it before starting any thread, or that thread would take the signals meant for the job.
    pub(crate) fn launch(&self) -> Result<ExitCode> {
        super::front::run(self)
    }

    pub(super) fn grace(&self) -> Duration {
        Duration::from_secs(self.options.grace.into())
    }

    pub(super) fn label(&self) -> Label {
        match self.options {
            Options { tag_output: true, .. } => Label::RankAndStream,
            Options { prepend_rank: true, .. } => Label::Rank,
            _ => Label::None,
        }
    }

    /// The index of each rank's program, in the order of the ranks.
    pub(super) fn appnums(&self) -> impl Iterator<Item = usize> {
        let programs = self.programs.iter().enumerate();
        programs.flat_map(|(appnum, program)| std::iter::repeat_n(appnum, program.ranks() as usize))
    }

    /// The variables to set for a program. Of two with one name, the later counts.
    pub(super) fn variables(&self, appnum: usize) -> impl Iterator<Item = &Variable> {
        let (first, own) = (&self.programs[0], &self.programs[appnum]);
        [&self.options.genv, &first.export, &own.export, &own.env].into_iter().flatten()
    }
}

/// The limit from `--timeout`, or else from MPICH's variable. Zero or less means none.
fn timeout(option: Option<i32>) -> Result<Option<Duration>, String> {
    let variable = std::env::var_os("MPIEXEC_TIMEOUT").filter(|text| !text.is_empty());
    let seconds = match (option, variable) {
        (Some(seconds), _) => seconds,
        (None, Some(text)) => (text.to_string_lossy().parse())
            .map_err(|_| format!("MPIEXEC_TIMEOUT={text:?} is not a whole number of seconds"))?,
        (None, None) => 0,
    };
    Ok((seconds > 0).then(|| Duration::from_secs(seconds as u64)))
}
