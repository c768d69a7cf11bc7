//! Performance variables, reports and the dump.

use std::fmt;
use std::io::Write;

use btl::Inspect;

use super::Engine;
use super::counters::Counters;
use super::op::Stage;
use crate::settings::Settings;
use crate::{Deadline, Snapshot};

/// The most operations and messages that a dump lists.
const LISTED: usize = 64;

pub(super) fn next_report(settings: &Settings) -> Deadline {
    let interval = settings.report_interval;
    if interval.is_zero() { Deadline::Never } else { interval.into() }
}

fn print_line(line: String) {
    // In one write, so that ranks' lines do not mix. A closed standard error is no reason to fail.
    let _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

impl Engine {
    /// Everything with counters of its own, in an order that never changes.
    fn parts(&self) -> impl Iterator<Item = &dyn Inspect> {
        let transports = self.transports.slots.iter().map(|slot| slot.transport.get() as _);
        let memory = self.state.memory.as_deref().map(|memory| memory as _);
        let memory_rma = self.transports.memory_rma.as_deref().map(|rma| rma as _);
        transports.chain(memory).chain(memory_rma)
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let state = &self.state;
        let own = Counters {
            most_requests: state.ops.high_water() as u64,
            posted: state.posted.len() as u64,
            unexpected: state.unexpected.len() as u64,
            connections: self.transports.links.into(),
            ..state.counters.clone()
        };
        let own = ("pml", "pml".to_owned(), own.readings());
        let parts = self.parts().map(|part| (part.family(), part.device(), part.counters()));
        Snapshot::new(state.peers.me, std::iter::once(own).chain(parts))
    }

    pub(super) fn report_if_due(&mut self) {
        if self.next_report.has_passed() {
            self.next_report = next_report(&self.settings);
            self.report();
        }
    }

    pub(super) fn report(&self) {
        print_line(self.snapshot().to_json());
    }

    /// Tells the user of something that no call can return.
    pub(super) fn warn(&self, what: impl fmt::Display) {
        print_line(format!("tagwire: {}: {what}", self.state.peers.me));
    }

    pub(crate) fn dump(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let state = &self.state;
        writeln!(out, "{} of {}: {:?}", state.peers.me, state.peers.size, state.phase)?;

        let mut from = 0;
        let next = || state.ops.next(&mut from, |op| op.stage != Stage::Done);
        let ops: Vec<_> = std::iter::from_fn(next).collect();
        writeln!(out, "operations in flight: {}", ops.len())?;
        for op in ops.iter().take(LISTED).map(|&id| &state.ops[id]) {
            writeln!(out, "  {:?}: {}, {} of {} bytes", op.stage, op.key, op.moved, op.len)?;
        }

        writeln!(out, "messages waiting for a receive: {}", state.unexpected.len())?;
        for (key, kept) in
            state.unexpected.entries().take(LISTED).map(|at| state.unexpected.get(at))
        {
            let form = if kept.offer().is_some() { "offered" } else { "here" };
            writeln!(out, "  {key}, {} bytes {form}", kept.len())?;
        }

        for (rank, peer) in state.peers.iter() {
            let links: Vec<_> =
                peer.links_up().map(|(link, _)| self.transports.name(link)).collect();
            writeln!(
                out,
                "{rank}: {:?} over {links:?}; {} packets and {} streams queued; \
                 {} bytes of allowance left there, {} in use here",
                peer.route,
                peer.queue.len(),
                peer.streams.len(),
                peer.credit,
                peer.held + peer.borrowed,
            )?;
        }
        for part in self.parts() {
            writeln!(out, "{}:", part.device())?;
            part.dump(out)?;
        }
        Ok(())
    }
}
