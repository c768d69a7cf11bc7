//! Every rank exchanges a message with every rank, checks each byte, and says what that took.
//!
//! ```text
//! tagwire run -n 64 alltoall [BYTES… | none]
//! ```
//!
//! There is one exchange for each length. With `none`, the ranks only meet and leave.

use std::error::Error;
use std::process::ExitCode;

use pml::{Rank, Tag, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One length for each way of sending: in a cache line, eagerly, and by rendezvous.
const LENGTHS: [usize; 3] = [8, 1000, 300_000];

/// These show which transport reached how many peers.
const COUNTERS: [&str; 4] = ["sm_rings_made", "sm_sends", "usnic_connections", "usnic_sends"];

fn main() -> ExitCode {
    run().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("alltoall: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let lengths = match arguments.as_slice() {
        [] => LENGTHS.to_vec(),
        [only] if only == "none" => Vec::new(),
        lengths => (lengths.iter().map(|length| length.parse().ok()).collect::<Option<_>>())
            .ok_or("usage: alltoall [BYTES… | none]")?,
    };

    let worker = Worker::join()?;
    for &length in &lengths {
        exchange(&worker, length)?;
    }

    // Between the barriers every rank is alive, so shared pages are divided among them all.
    worker.barrier()?;
    let (snapshot, memory) = (worker.snapshot()?, proportional_kib()?);
    worker.barrier()?;
    let counters = COUNTERS.map(|name| format!("{name}={}", snapshot.total(name).unwrap_or(0)));
    let (me, size, counters) = (worker.rank().0, worker.size(), counters.join(" "));
    let verified = lengths.len() * size as usize;
    println!("rank={me} verified={verified} pss_kib={memory} {counters}");
    Ok(worker.close()?)
}

fn exchange(worker: &Worker, length: usize) -> Result<()> {
    let me = worker.rank();
    let ranks = || (0..worker.size()).map(Rank);
    let outgoing: Vec<Vec<u8>> = ranks().map(|to| message(me, to, length).collect()).collect();
    let mut incoming = vec![vec![0_u8; length]; outgoing.len()];
    worker.scope(|scope| {
        for (from, buffer) in ranks().zip(&mut incoming) {
            scope.irecv((from, Tag(0)), buffer);
        }
        for (to, data) in ranks().zip(&outgoing) {
            scope.isend((to, Tag(0)), data);
        }
        Ok(())
    })?;
    for (from, received) in ranks().zip(incoming) {
        if !message(from, me, length).eq(received) {
            return Err(format!("{length} bytes from {from} to {me} arrived damaged").into());
        }
    }
    Ok(())
}

/// Bytes that depend on both ranks and on their position.
fn message(from: Rank, to: Rank, length: usize) -> impl Iterator<Item = u8> {
    let pair = u64::from(from.0) << 48 | u64::from(to.0) << 32;
    (1..=length as u64).map(move |at| ((pair + at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
}

/// This process's resident memory, with each shared page divided among its users.
fn proportional_kib() -> Result<u64> {
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let mut from_label = totals.split_whitespace().skip_while(|word| *word != "Pss:");
    Ok(from_label.nth(1).ok_or("the kernel reports no Pss")?.parse()?)
}
