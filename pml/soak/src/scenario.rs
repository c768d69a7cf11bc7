//! What is soaked: each transport, with each kind of fault.

use std::fmt;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Transport {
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
pub(crate) enum Fault {
    /// One long job with the default settings.
    Steady,
    /// Many short jobs with random settings, in most of which a rank is killed or leaves early.
    Churn,
    /// Many short jobs with random settings, in which allocations fail.
    Starved,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scenario {
    pub(crate) transport: Transport,
    /// Whether buffers may be on a simulated GPU, whose IPC calls fail at times.
    pub(crate) cuda: bool,
    pub(crate) fault: Fault,
}

impl Scenario {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let on_host =
            [Transport::Sm, Transport::Faulty, Transport::Udp, Transport::Lossy, Transport::Verbs];
        let on_device = [Transport::Sm, Transport::Udp, Transport::Verbs];
        let ways = on_host.map(|it| (it, false)).into_iter().chain(on_device.map(|it| (it, true)));
        ways.flat_map(|(transport, cuda)| {
            [Fault::Steady, Fault::Churn, Fault::Starved].map(|fault| Self {
                transport,
                cuda,
                fault,
            })
        })
    }

    pub(crate) fn ranks(self) -> u32 {
        if self.transport == Transport::Sm && !self.cuda { 4 } else { 3 }
    }

    /// Its share of the messages. Faster transports get more.
    pub(crate) fn weight(self) -> u64 {
        let way = match self.transport {
            _ if self.cuda => 1,
            Transport::Sm => 150,
            Transport::Faulty | Transport::Udp => 25,
            Transport::Lossy | Transport::Verbs => 6,
        };
        if self.fault == Fault::Steady { 2 * way } else { way }
    }

    /// The shortest allocation that may fail in some round, apart from pools.
    pub(crate) fn smallest_failure(self, random: &mut Rng) -> usize {
        let pools_only = match self.transport {
            // The injector of faults cannot do without its lists.
            Transport::Faulty => true,
            Transport::Sm if !self.cuda => false,
            // Pools grow seldom, and on their own can be made to fail more often.
            _ => random.u8(..3) == 0,
        };
        if pools_only { usize::MAX } else { 4096 }
    }

    /// Counts that stay at zero only if the faults have not been injected.
    pub(crate) fn required_counts(self) -> impl Iterator<Item = &'static str> {
        let required_counts = [
            (self.transport == Transport::Faulty, "sm_injected_busy"),
            (self.transport == Transport::Lossy, "usnic_fast_retransmits"),
            (self.cuda, "device_buffers"),
            (self.fault == Fault::Churn, "ranks_killed"),
            (self.fault == Fault::Starved, "allocations_failed"),
        ];
        required_counts.into_iter().filter_map(|(applies, name)| applies.then_some(name))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = if self.cuda { "cuda" } else { "host" };
        f.pad(&format!("{memory}-{:?}-{:?}", self.transport, self.fault).to_lowercase())
    }
}
