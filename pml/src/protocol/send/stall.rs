//! Noticing a send that has waited long for its receiver's budget, so that the user can be told.

use std::time::Duration;

use crate::protocol::{Core, Stage, Why};
use crate::requests::Id;
use crate::{Deadline, Rank};

pub(crate) const LONG_STALL: Duration = Duration::from_secs(10);

/// It times one stalled send at a time, so that the others cost nothing.
#[derive(Debug, Clone, Copy)]
pub(crate) enum StallWatch {
    /// No send was stalled when this many had ever been.
    Idle(u64),
    Timing(Id, Deadline),
    Reported,
}

fn is_stalled(stage: Option<Stage>) -> bool {
    use Stage::{AwaitingCts, Rts};
    matches!(stage, Some(Rts { why: Why::NoCredit, .. } | AwaitingCts { why: Why::NoCredit }))
}

impl StallWatch {
    /// When [`check`](Self::check) must next be called, if no send starts before.
    pub(crate) fn due(self) -> Deadline {
        if let Self::Timing(_, due) = self { due } else { Deadline::Never }
    }

    /// The receiver of a send that has been stalled for long. It gives one only once.
    pub(crate) fn check(&mut self, core: &Core) -> Option<Rank> {
        let stalls = core.counters.allowance_stalls;
        match *self {
            Self::Reported => return None,
            Self::Idle(seen) if seen == stalls => return None,
            Self::Timing(id, due) if is_stalled(core.requests.stage(id)) => {
                return due.has_passed().then(|| {
                    *self = Self::Reported;
                    core.requests[id].rank()
                });
            }
            _ => {}
        }
        let stalled = core.requests.next(&mut 0, |op| is_stalled(op.stage()));
        *self = stalled.map_or(Self::Idle(stalls), |id| Self::Timing(id, LONG_STALL.into()));
        None
    }
}
