//! Taking the samples: every contestant in turn, over and over.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::SuiteRun;
use super::job::Job;
use super::machine::Cores;
use super::placement::Placement;
use super::programs::{Program, Programs};
use super::report::{LEAST_SAMPLES, Participant, Skipped};
use super::row::{Row, calibrate};
use super::suites::{Contestant, Suite};

/// One figure, with the cache-line crossing times just before and after it.
pub(super) struct Sample {
    pub(super) row: Row,
    pub(super) contestant: &'static str,
    pub(super) figure: f64,
    pub(super) crossings: [f64; 2],
}

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) participants: Vec<Participant>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) samples: Vec<Sample>,
}

impl Outcome {
    /// Whether every contestant has enough samples of `row` in one and the same of `placements`.
    fn can_compare(&self, row: Row, placements: &[Placement]) -> bool {
        placements.iter().any(|placement| {
            let placed =
                self.samples.iter().filter(|s| s.row == row && placement.holds(s.crossings));
            let count = |name| placed.clone().filter(|sample| sample.contestant == name).count();
            self.participants.iter().all(|participant| count(participant.name) >= LEAST_SAMPLES)
        })
    }

    pub(super) fn placements(&self) -> Vec<Placement> {
        Placement::find(self.samples.iter().flat_map(|sample| sample.crossings).collect())
    }
}

/// How far one row has got.
struct RowProgress {
    row: Row,
    /// For each job, the iterations that fill a sample.
    iterations: Vec<u64>,
    rounds: usize,
    spent: Duration,
}

impl RowProgress {
    /// Reaches one when the row has had both its time and its rounds.
    fn progress(&self, effort: Effort) -> f64 {
        self.spent.div_duration_f64(effort.time).min(self.rounds as f64 / effort.rounds as f64)
    }
}

/// The least that each row gets.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    pub(super) time: Duration,
    pub(super) rounds: usize,
    /// The limit for a row that has no ratio by then, because the cores moved during its samples.
    pub(super) most_rounds: usize,
}

/// The row that is furthest behind, so that each sees every placement of the run. When all have had
/// their share, it is one that still has no ratio.
fn next_row(rows: &[RowProgress], effort: Effort, outcome: &Outcome) -> Option<usize> {
    let progress = rows.iter().map(|row| row.progress(effort)).enumerate();
    let behind = progress.filter(|&(_, done)| done < 1.0).min_by(|a, b| a.1.total_cmp(&b.1));
    behind.map(|(index, _)| index).or_else(|| {
        let placements = outcome.placements();
        rows.iter().position(|it| {
            it.rounds < effort.most_rounds && !outcome.can_compare(it.row, &placements)
        })
    })
}

pub(super) fn run(
    suite_run: &SuiteRun,
    programs: &Programs,
    cores: Cores,
    effort: Effort,
    out: &Path,
) -> Result<Outcome> {
    let bar = ProgressBar::new(1000).with_prefix(suite_run.suite.title).with_message("starting");
    bar.set_style(ProgressStyle::with_template("{prefix} {bar:30} {percent:>3}% {msg}")?);
    bar.tick();

    let mut outcome = Outcome::default();
    let mut jobs = start(suite_run, programs, cores, out, &mut outcome)?;
    let (mut rows, suite) = (Vec::new(), suite_run.suite);
    let sample = |job: &mut Job, row, iterations| match suite.busy {
        true => cores.while_busy(|| job.sample(row, iterations)),
        false => job.sample(row, iterations),
    };
    for &row in &suite_run.rows {
        let iterations = jobs.iter_mut().map(|(name, job)| {
            calibrate(suite.sample, |iterations| sample(job, row, iterations)).context(*name)
        });
        let iterations = iterations.collect::<Result<_>>()?;
        rows.push(RowProgress { row, iterations, rounds: 0, spent: Duration::ZERO });
    }

    while let Some(next) = next_row(&rows, effort, &outcome) {
        let row_progress = &mut rows[next];
        bar.set_position((1000.0 * row_progress.progress(effort)) as u64);
        bar.set_message(row_progress.row.to_string());
        let began = Instant::now();
        let mut before = cores.crossing()?;
        for turn in 0..jobs.len() {
            // Each round starts with another contestant, so none always finds the caches coldest.
            let index = (row_progress.rounds + turn) % jobs.len();
            let ((contestant, job), iterations) =
                (&mut jobs[index], row_progress.iterations[index]);
            let time = sample(job, row_progress.row, iterations).context(*contestant)?;
            let after = cores.crossing()?;
            let (row, figure) = (row_progress.row, row_progress.row.figure(iterations, time));
            outcome.samples.push(Sample { row, contestant, figure, crossings: [before, after] });
            before = after;
            if time < suite.sample / 2 {
                // The calibration was disturbed, or ran in a slower placement.
                row_progress.iterations[index] *= 2;
            }
        }
        row_progress.rounds += 1;
        row_progress.spent += began.elapsed();
    }
    bar.finish_and_clear();
    jobs.iter_mut().for_each(|(_, job)| job.tell_to_exit());
    Ok(outcome)
}

/// Starts all contestants at once. A peer that cannot run is skipped; Tagwire has to run.
fn start(
    suite_run: &SuiteRun,
    programs: &Programs,
    cores: Cores,
    out: &Path,
    outcome: &mut Outcome,
) -> Result<Vec<(&'static str, Job)>> {
    let spawn = |contestant: &&Contestant| spawn(suite_run.suite, contestant, programs, out);
    let spawned: Vec<_> = suite_run.contestants.iter().map(spawn).collect();

    let mut jobs = Vec::new();
    for (&&Contestant { name, program, .. }, job) in suite_run.contestants.iter().zip(spawned) {
        match job.and_then(|mut job| Ok((job.greet(suite_run.suite.ranks, cores)?, job))) {
            Ok((library, job)) => {
                outcome.participants.push(Participant { name, library, peer: program.is_peer() });
                jobs.push((name, job));
            }
            Err(error) if program.is_peer() => {
                outcome.skipped.push(Skipped { name, reason: format!("{error:#}") });
            }
            Err(error) => return Err(error.context(name)),
        }
    }
    let reasons: Vec<_> = outcome.skipped.iter().map(|skipped| skipped.reason.as_str()).collect();
    ensure!(!jobs.is_empty(), "no contestant can run: {}", reasons.join("; "));
    Ok(jobs)
}

fn spawn(suite: &Suite, contestant: &Contestant, programs: &Programs, out: &Path) -> Result<Job> {
    let command = wrap(programs.command(contestant.program, suite)?, suite, contestant);
    Job::spawn(command, &out.join(format!("{}-{}.log", suite.name, contestant.name)))
}

/// The last size before each of Tagwire's changes of method, with the settings in force.
pub(super) fn switches(
    suite: &Suite,
    programs: &Programs,
    cores: Cores,
    out: &Path,
) -> Result<Vec<usize>> {
    let perf = Contestant { name: "switches", program: Program::Perf, ..suite.contestants[0] };
    let mut job = spawn(suite, &perf, programs, out)?;
    job.greet(suite.ranks, cores)?;
    Ok([&job.switches()?, suite.hidden_switches].concat())
}

/// Says why, if this machine cannot set up the suite's environment, such as a network namespace.
pub(super) fn check_environment(suite_run: &SuiteRun) -> Result<()> {
    for contestant in suite_run.contestants.iter().filter(|_| !suite_run.suite.wrapper.is_empty()) {
        let output = wrap(Command::new("true"), suite_run.suite, contestant).output();
        let output =
            output.with_context(|| format!("cannot start {}", suite_run.suite.wrapper[0]))?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", said.lines().next().unwrap_or("its set-up failed"));
    }
    Ok(())
}

/// Puts `inner` in the suite's wrapper, and gives it the contestant's settings.
fn wrap(inner: Command, suite: &Suite, contestant: &Contestant) -> Command {
    let mut command = match suite.wrapper {
        [] => inner,
        [wrapper, options @ ..] => {
            let mut outer = Command::new(wrapper);
            outer.args(options).arg(inner.get_program()).args(inner.get_args());
            outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
            outer
        }
    };
    command.envs(suite.env.iter().chain(contestant.env).copied());
    command
}
