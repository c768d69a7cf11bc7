//! Finding the sizes at which a link changes protocol, by watching the counters.

use anyhow::{Context, Result};
use pml::{Any, Worker};

use super::comm::{Comm, DATA, Mode};
use super::data::Buffer;

const LONGEST: usize = 64 << 20;

/// The counters that tell a message that leaves whole, one in pieces and a handshake apart.
const PROTOCOL_COUNTERS: [&str; 2] = ["pml_completions", "pml_rendezvous_sends"];

/// The last size before each switch, in order. Both ranks call this, and rank 0 gets the answer.
pub(super) fn find(worker: &Worker<impl Mode>) -> Result<Vec<usize>> {
    let (comm, mut buffer) = (Comm::new(worker), Buffer::default());
    let bytes = buffer.reserve(LONGEST)?;
    comm.barrier()?;
    if comm.rank == 1 {
        while worker.recv((comm.peer, Any), bytes)?.tag == DATA {
            comm.signal_from(1)?;
        }
        return Ok(Vec::new());
    }
    let switches = bisect(|len| {
        let before = worker.snapshot()?;
        worker.send((comm.peer, DATA), &bytes[..len])?;
        let counted = worker.snapshot()?.since(&before);
        comm.signal_from(1)?;
        let moved = |name| Ok(counted.total(name).with_context(|| format!("no {name}"))? > 0);
        PROTOCOL_COUNTERS.into_iter().map(moved).collect::<Result<Vec<_>>>()
    })?;
    comm.signal_from(0)?;
    Ok(switches)
}

/// Every size after which `protocol` changes, given that it never changes back.
fn bisect<P: PartialEq>(mut protocol: impl FnMut(usize) -> Result<P>) -> Result<Vec<usize>> {
    let (mut switches, mut same, last) = (Vec::new(), 0, protocol(LONGEST)?);
    loop {
        let (current, mut other) = (protocol(same)?, LONGEST);
        if current == last || same == LONGEST {
            return Ok(switches);
        }
        while other - same > 1 {
            let middle = same.midpoint(other);
            *(if protocol(middle)? == current { &mut same } else { &mut other }) = middle;
        }
        switches.push(same);
        same = other;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bisection_finds_the_last_size_before_each_switch() {
        for switches in [&[][..], &[0, 1, 1400, 128 << 10, LONGEST - 1]] {
            let protocol = |len| Ok(switches.partition_point(|&last| last < len));
            assert_eq!(bisect(protocol).unwrap(), switches);
        }
    }
}
