//! What is soaked: each way between ranks, with each kind of trouble.

use std::fmt;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Link {
    Sm,
    /// Shared memory that is busy, late and declines transfers at random.
    Faulty,
    Udp,
    /// Two rails of UDP that lose, repeat, reorder and corrupt datagrams.
    Lossy,
    /// The strict model, whose registrations fail at times, or the device in `TEST_RDMA_DEVICE`.
    Verbs,
}

/// Ranks are stopped at random in all of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Trouble {
    /// One long job with the default settings.
    Steady,
    /// Many short jobs with random settings, in most of which a rank is killed or leaves early.
    Churn,
    /// Many short jobs with random settings, in which allocations fail.
    Starved,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scenario {
    pub(crate) link: Link,
    /// Whether buffers may be on a simulated GPU, whose IPC calls fail at times.
    pub(crate) cuda: bool,
    pub(crate) trouble: Trouble,
}

impl Scenario {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let on_host = [Link::Sm, Link::Faulty, Link::Udp, Link::Lossy, Link::Verbs];
        let on_device = [Link::Sm, Link::Udp, Link::Verbs];
        let ways = on_host.map(|it| (it, false)).into_iter().chain(on_device.map(|it| (it, true)));
        ways.flat_map(|(link, cuda)| {
            [Trouble::Steady, Trouble::Churn, Trouble::Starved].map(|trouble| Self {
                link,
                cuda,
                trouble,
            })
        })
    }

    pub(crate) fn ranks(self) -> u32 {
        if self.link == Link::Sm && !self.cuda { 4 } else { 3 }
    }

    /// Its share of the messages. Faster ways get more.
    pub(crate) fn weight(self) -> u64 {
        let way = match self.link {
            _ if self.cuda => 1,
            Link::Sm => 150,
            Link::Faulty | Link::Udp => 25,
            Link::Lossy | Link::Verbs => 6,
        };
        if self.trouble == Trouble::Steady { 2 * way } else { way }
    }

    /// The shortest allocation that may fail in some round, apart from pools.
    pub(crate) fn smallest_failure(self, dice: &mut Rng) -> usize {
        let pools_only = match self.link {
            // The injector of faults cannot do without its lists.
            Link::Faulty => true,
            Link::Sm if !self.cuda => false,
            // Pools grow seldom, and on their own can be made to fail more often.
            _ => dice.u8(..3) == 0,
        };
        if pools_only { usize::MAX } else { 4096 }
    }

    /// Counts that stay at zero only if the faults have not been injected.
    pub(crate) fn signs(self) -> impl Iterator<Item = &'static str> {
        let signs = [
            (self.link == Link::Faulty, "sm_injected_busy"),
            (self.link == Link::Lossy, "usnic_fast_retransmits"),
            (self.cuda, "device_buffers"),
            (self.trouble == Trouble::Churn, "ranks_killed"),
            (self.trouble == Trouble::Starved, "allocations_failed"),
        ];
        signs.into_iter().filter_map(|(applies, name)| applies.then_some(name))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = if self.cuda { "cuda" } else { "host" };
        f.pad(&format!("{memory}-{:?}-{:?}", self.link, self.trouble).to_lowercase())
    }
}
