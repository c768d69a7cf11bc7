//! How long a call may wait.

use std::time::{Duration, Instant};

/// How long to wait. An [`Instant`] or a [`Duration`] converts to one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deadline {
    /// Make some progress, but do not wait.
    Now,
    /// Wait until this time.
    At(Instant),
    /// Wait for as long as it takes.
    Never,
}

impl Deadline {
    #[inline]
    pub(crate) fn has_passed(self) -> bool {
        match self {
            Self::Now => true,
            Self::At(time) => Instant::now() >= time,
            Self::Never => false,
        }
    }

    /// The time left, if there is a limit.
    pub(crate) fn left(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(time) => Some(time.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    pub(crate) fn earlier(self, other: Self) -> Self {
        match (self, other) {
            (Self::At(one), Self::At(other)) => Self::At(one.min(other)),
            (Self::Now, _) | (_, Self::Never) => self,
            (Self::Never, _) | (_, Self::Now) => other,
        }
    }
}

impl From<Instant> for Deadline {
    fn from(time: Instant) -> Self {
        Self::At(time)
    }
}

impl From<Duration> for Deadline {
    fn from(limit: Duration) -> Self {
        Instant::now().checked_add(limit).map_or(Self::Never, Self::At)
    }
}
