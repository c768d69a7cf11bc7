//! `cargo xtask bench`: Tagwire beside other MPIs. docs/benchmarks.md describes the method.

mod job;
mod machine;
mod placement;
mod plot;
mod programs;
mod race;
mod report;
#[path = "../../../cli/src/perf/row.rs"]
mod row;
mod suites;
mod table;
mod udp;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::machine::Cores;
use self::programs::Programs;
use self::report::{Report, Skipped, SuiteReport};
use self::suites::{Contestant, SUITES, Suite};
use crate::peers::Peer;
use crate::shell;

/// Options of `cargo xtask bench`.
#[derive(Debug, clap::Args)]
pub(crate) struct Bench {
    /// Take fewer samples, to finish within 30 seconds
    #[arg(long)]
    quick: bool,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Print the tables as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Compare with the Open MPI or MPICH installed under PREFIX
    #[arg(long, value_name = "PREFIX")]
    peer: Vec<PathBuf>,
    /// Run only these suites
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    suite: Vec<String>,
    /// Run only these rows: any size of any kind (lat-8, bw-2M), or a kind's usual sizes (lat)
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    rows: Vec<String>,
    /// Run only these contestants
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// Time to spend on each row [default: 3, or 0.5 with --quick]
    #[arg(long, value_parser = seconds)]
    seconds: Option<Duration>,
    /// Run the crates' criterion benchmarks instead, or those that match FILTER
    #[arg(long, value_name = "FILTER")]
    #[arg(conflicts_with_all = ["json", "markdown", "peer", "suite", "rows", "only", "seconds"])]
    criterion: Option<Option<String>>,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Bench {
    pub(crate) fn run(self) -> Result<()> {
        if let Some(filter) = &self.criterion {
            let mut cargo = shell::cargo();
            cargo.args(["bench", "--workspace", "--bench", "*", "--"]).args(filter);
            return shell::run(cargo.args(self.quick.then_some("--quick")));
        }

        let (mut plan, mut skipped) = (self.plan()?, Vec::new());
        plan.retain(|heat| {
            let Err(error) = race::check_surroundings(heat) else { return true };
            skipped.push(Skipped { name: heat.suite.name, reason: format!("{error:#}") });
            false
        });
        let reasons = Vec::from_iter(skipped.iter().map(|suite| suite.reason.as_str()));
        ensure!(!plan.is_empty(), "no suite can run here: {}", reasons.join("; "));
        let out = shell::target_dir().join("bench");
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        let contestants = plan.iter().flat_map(|heat| heat.contestants.iter().copied());
        let programs = Programs::build(contestants, Peer::find(&self.peer)?, &out)?;

        let cores = Cores::claim()?;
        let per_row =
            self.seconds.unwrap_or(Duration::from_millis(if self.quick { 500 } else { 3000 }));
        let mut report = Report { machine: machine::describe(cores), suites: Vec::new(), skipped };
        for heat in &plan {
            let outcome = race::run(heat, &programs, cores, per_row, &out)?;
            let suite = SuiteReport::new(heat, outcome);
            plot::draw(&suite, &out.join(format!("{}.svg", suite.name)))?;
            report.suites.push(suite);
        }

        let json = serde_json::to_string_pretty(&report)? + "\n";
        fs::write(out.join("results.json"), &json)?;
        print!("{}", if self.json { json } else { table::render(&report, self.markdown) });
        eprintln!("\nresults.json, the plots and the contestants' logs are in {}", out.display());
        Ok(())
    }

    /// What the options select from each suite.
    fn plan(&self) -> Result<Vec<Heat>> {
        check_names("suite", &self.suite, SUITES.iter().map(|suite| suite.name))?;
        let suites = SUITES.iter().filter(|suite| selects(&self.suite, suite.name));
        let all = suites.clone().flat_map(|suite| suite.contestants);
        check_names("contestant", &self.only, all.map(|contestant| contestant.name))?;

        let mut plan = Vec::new();
        for suite in suites {
            let contestants = suite.contestants.iter().filter(|c| selects(&self.only, c.name));
            let hurried = self.quick && self.only.is_empty();
            let contestants = contestants.filter(|c| !(hurried && c.name == udp::SLOWEST));
            let (contestants, rows) = (contestants.collect::<Vec<_>>(), suite.select(&self.rows)?);
            if !contestants.is_empty() && !rows.is_empty() {
                plan.push(Heat { suite, contestants, rows });
            }
        }
        ensure!(!plan.is_empty(), "those options leave nothing to run");
        Ok(plan)
    }
}

/// The part of a suite that is to run.
struct Heat {
    suite: &'static Suite,
    contestants: Vec<&'static Contestant>,
    rows: Vec<row::Row>,
}

/// Whether a list of names from the command line includes `name`. An empty one includes all.
fn selects(list: &[String], name: &str) -> bool {
    list.is_empty() || list.iter().any(|listed| listed == name)
}

fn check_names<'a>(
    what: &str,
    list: &[String],
    known: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let known = known.collect::<std::collections::BTreeSet<_>>();
    let choices = Vec::from_iter(known.iter().copied()).join(", ");
    for name in list {
        ensure!(known.contains(name.as_str()), "`{name}` is no {what}; choose from {choices}");
    }
    Ok(())
}
