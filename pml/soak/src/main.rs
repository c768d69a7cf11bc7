//! Seeded random traffic between real processes, with faults, checked message by message.
//!
//! The [`supervisor`] takes a set of [`processes`] through each [`scenario`]. A [`rank`] works in
//! rounds: every rank can compute any other's [`plan`], receives it in a random way of its own
//! ([`round`]), and then [`audit`]s what it got. The seed fixes the plans and settings, but not the
//! timing, so a failure may take several runs to repeat.

mod allocator;
mod audit;
mod buffer;
mod footprint;
#[path = "../../../usnic-btl/tests/sockets/lossy.rs"]
mod lossy;
mod orders;
mod plan;
mod processes;
mod rank;
mod round;
mod scenario;
mod supervisor;
mod tally;
mod transports;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::scenario::Scenario;
use crate::tally::Tally;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

/// Seeded random traffic between real processes, with faults, checked message by message.
#[derive(Debug, Parser)]
struct Options {
    /// Run only the scenarios whose names contain one of these, such as `sm-` or `starved`
    filters: Vec<String>,
    /// About how many messages to send in all
    #[arg(long, default_value_t = 2_000_000)]
    messages: u64,
    /// Chooses the traffic, the settings and the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Start each rank under this command, such as valgrind. Footprints are then not judged
    #[arg(long, value_name = "COMMAND")]
    under: Option<String>,
    /// Be a rank, and take orders from standard input
    #[arg(long, hide = true)]
    rank: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.rank {
        return rank::serve();
    }
    let is_chosen = |scenario: &Scenario| {
        let (name, filters) = (scenario.to_string(), &options.filters);
        filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
    };
    let chosen: Vec<Scenario> = Scenario::all().filter(is_chosen).collect();
    let names = Scenario::all().map(|scenario| scenario.to_string()).collect::<Vec<_>>();
    ensure!(!chosen.is_empty(), "no scenario is chosen; there are {}", names.join(", "));

    let weights: u64 = chosen.iter().map(|scenario| scenario.weight()).sum();
    let mut total = Tally::default();
    for &scenario in &chosen {
        let (messages, seed) = (options.messages * scenario.weight() / weights, options.seed);
        let tally = supervisor::run(scenario, messages, seed, options.under.as_deref());
        total.merge(&tally.with_context(|| {
            format!(
                "{scenario} failed; to repeat it: {scenario} --seed {seed} --messages {messages}"
            )
        })?);
    }
    println!("\n{total}\nsoak: {} passed, 0 failed", chosen.len());
    Ok(())
}
