//! What the supervisor and a rank say to each other, a line of JSON at a time.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::footprint::Footprint;
use crate::scenario::Scenario;
use crate::tally::Tally;

/// The life of one worker on each rank.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) scenario: Scenario,
    pub(crate) seed: u64,
    /// Whether each rank draws settings of its own.
    pub(crate) varied: bool,
    pub(crate) victim: Option<Victim>,
}

/// A rank that ends early.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Victim {
    pub(crate) rank: u32,
    pub(crate) round: u64,
    /// Whether it is killed soon after that round has begun, or closes its worker instead.
    pub(crate) killed: bool,
}

/// Each gets one [`Reply`], and a job takes them in this order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Order {
    Open {
        job: Job,
        rank: u32,
    },
    Connect {
        addresses: Vec<Vec<u8>>,
    },
    Run {
        rounds: Range<u64>,
    },
    Close,
    /// This one may come at any time.
    Measure,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Address(Vec<u8>),
    /// With what has been counted since the last reply.
    Done(Tally),
    Footprint(Footprint),
}

pub(crate) fn write_line(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}
