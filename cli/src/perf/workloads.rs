//! The workloads, on two ranks.
//!
//! `xtask/src/bench/workloads.c` is the same program for any MPI. Change both or neither.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pml::{Rank, Raw, Request, Tag, Worker};

use super::row::{Kind, Row, WINDOW};

const LINE: usize = 64;
const ALIGN: usize = 4096;
const DEEP_LEN: usize = 8;
const DATA: Tag = Tag(0);
const SIGNAL: Tag = Tag(1);
const FIRST_DEEP: u32 = 2;

/// One rank's half of the workloads.
pub(super) struct Workloads<'w> {
    link: Link<'w>,
    outgoing: Buffer,
    incoming: Buffer,
    requests: Vec<Request<&'w Worker, Raw>>,
}

impl<'w> Workloads<'w> {
    /// `worker` is rank 0 or 1 of a job of two.
    pub(super) fn new(worker: &'w Worker) -> Self {
        let Rank(rank) = worker.rank();
        let link = Link { worker, rank, peer: Rank(1 - rank), run: 0 };
        Self {
            link,
            outgoing: Buffer::default(),
            incoming: Buffer::default(),
            requests: Vec::new(),
        }
    }

    /// Runs `iterations` of `row` with the other rank. Only rank 0's time means anything.
    ///
    /// A failure ends the job, so no operation in flight outlives its buffer.
    pub(super) fn sample(&mut self, row: Row, iterations: u64) -> Duration {
        let mut sample = || -> Result<Duration> {
            if iterations >= 4 {
                self.run_once(row, iterations / 4)?; // warms the caches
            }
            let time = self.run_once(row, iterations)?;
            // A library may hold back the last message until it is called again.
            self.link.meet()?;
            Ok(time)
        };
        sample().unwrap_or_else(|error| {
            eprintln!("tagwire: {row} on rank {}: {error:#}", self.link.rank);
            self.link.worker.abort(1, "a workload failed")
        })
    }

    fn run_once(&mut self, Row { kind, size }: Row, iterations: u64) -> Result<Duration> {
        self.link.run += 1;
        match kind {
            Kind::Lat => self.lat(size, iterations),
            Kind::Touch => self.touch(size, iterations),
            Kind::Deep => self.deep(size, iterations),
            Kind::Rate => self.stream(size, size, iterations),
            // One buffer for the whole window, as in osu_bw: 64 large ones would measure main memory.
            Kind::Bw => self.stream(size, 0, iterations),
        }
    }

    fn lat(&mut self, len: usize, iterations: u64) -> Result<Duration> {
        let link @ Link { worker, rank, peer, .. } = self.link;
        let (out, into) = (self.outgoing.reserve(len)?, self.incoming.reserve(len)?);
        link.fill(out);
        let began = link.start()?;
        for _ in 0..iterations {
            if rank == 0 {
                worker.send((peer, DATA), out)?;
            }
            worker.recv((peer, DATA), into)?;
            if rank == 1 {
                worker.send((peer, DATA), out)?;
            }
        }
        let time = began.elapsed();
        link.verify(into)?;
        Ok(time)
    }

    fn touch(&mut self, len: usize, iterations: u64) -> Result<Duration> {
        let link @ Link { worker, rank, peer, run } = self.link;
        let (out, into) = (self.outgoing.reserve(len)?, self.incoming.reserve(len)?);
        let mut wrong = 0;
        let began = link.start()?;
        for i in 0..iterations {
            let stamp = (run + i) as u8;
            if rank == 0 {
                out.fill(stamp);
                worker.send((peer, DATA), out)?;
            }
            worker.recv((peer, DATA), into)?;
            wrong = into.iter().step_by(LINE).fold(wrong, |wrong, byte| wrong | (byte ^ stamp));
            if rank == 1 {
                out.fill(stamp);
                worker.send((peer, DATA), out)?;
            }
        }
        let time = began.elapsed();
        ensure!(wrong == 0, "received wrong data");
        Ok(time)
    }

    /// The messages of a window lie `stride` bytes apart.
    fn stream(&mut self, len: usize, stride: usize, iterations: u64) -> Result<Duration> {
        let link @ Link { worker, rank, peer, .. } = self.link;
        let buffer = if rank == 0 { &mut self.outgoing } else { &mut self.incoming };
        let bytes = buffer.reserve(stride * (WINDOW - 1) + len)?;
        if rank == 0 {
            link.fill(bytes);
        }
        let base = bytes.as_mut_ptr();
        let began = link.start()?;
        for _ in 0..iterations {
            self.requests.extend((0..WINDOW).map(|slot| {
                // SAFETY: the slot lies in `bytes`, which we leave alone until every request has
                // finished or the job has ended. Receives that overlap write the same bytes.
                let at = unsafe { Raw::host(base.add(slot * stride), len) };
                if rank == 0 {
                    worker.isend((peer, DATA), at)
                } else {
                    worker.irecv((peer, DATA), at)
                }
            }));
            wait_all(&mut self.requests)?;
            link.signal_from(1)?;
        }
        let time = began.elapsed();
        if rank == 1 {
            link.verify(bytes)?;
        }
        Ok(time)
    }

    /// Rank 0 receives, and times the messages but not the posting.
    fn deep(&mut self, depth: usize, iterations: u64) -> Result<Duration> {
        let link @ Link { worker, rank, peer, .. } = self.link;
        let buffer = if rank == 1 { &mut self.outgoing } else { &mut self.incoming };
        let bytes = buffer.reserve(depth * DEEP_LEN)?;
        if rank == 1 {
            link.fill(bytes);
        }
        let envelope = |slot: usize| (peer, Tag(FIRST_DEEP + slot as u32));
        let mut time = Duration::ZERO;
        link.meet()?;
        for _ in 0..iterations {
            if rank == 1 {
                link.signal_from(0)?;
                for (slot, message) in bytes.chunks_exact(DEEP_LEN).enumerate().rev() {
                    worker.send(envelope(slot), message)?;
                }
                continue;
            }
            self.requests.extend(bytes.chunks_exact_mut(DEEP_LEN).enumerate().map(|(slot, at)| {
                // SAFETY: we leave `bytes` alone until every request has finished or the job has
                // ended.
                worker.irecv(envelope(slot), unsafe { Raw::host(at.as_mut_ptr(), DEEP_LEN) })
            }));
            let began = Instant::now();
            link.signal_from(0)?;
            wait_all(&mut self.requests)?;
            time += began.elapsed();
        }
        if rank == 0 {
            link.verify(bytes)?;
        }
        Ok(time)
    }
}

#[inline]
fn wait_all(requests: &mut Vec<Request<&Worker, Raw>>) -> pml::Result<()> {
    for request in requests.drain(..) {
        request.wait()?;
    }
    Ok(())
}

/// This rank's end of the link.
#[derive(Clone, Copy)]
struct Link<'w> {
    worker: &'w Worker,
    rank: u32,
    peer: Rank,
    /// Counts runs, so that no run's data can pass for another's.
    run: u64,
}

impl Link<'_> {
    /// One byte from rank `from` to the other.
    fn signal_from(self, from: u32) -> pml::Result<()> {
        if self.rank == from {
            self.worker.send((self.peer, SIGNAL), &[0u8])
        } else {
            self.worker.recv((self.peer, SIGNAL), &mut [0u8]).map(drop)
        }
    }

    fn meet(self) -> pml::Result<()> {
        self.signal_from(0)?;
        self.signal_from(1)
    }

    /// Reads the clock once both ranks are ready.
    fn start(self) -> pml::Result<Instant> {
        self.meet().map(|()| Instant::now())
    }

    fn fill(self, bytes: &mut [u8]) {
        fill(bytes, 2 * self.run + u64::from(self.rank));
    }

    fn verify(self, bytes: &[u8]) -> Result<()> {
        ensure!(holds(bytes, 2 * self.run + u64::from(self.peer.0)), "received wrong data");
        Ok(())
    }
}

/// Word number `index` of the data made from `seed`.
fn pattern(seed: u64, index: usize) -> [u8; 8] {
    let word = ((seed << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    word.wrapping_add(seed).to_le_bytes()
}

pub(super) fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, word)| *word = pattern(seed, index));
    rest.copy_from_slice(&pattern(seed, words.len())[..rest.len()]);
}

pub(super) fn holds(bytes: &[u8], seed: u64) -> bool {
    let (words, rest) = bytes.as_chunks();
    words.iter().enumerate().all(|(index, word)| *word == pattern(seed, index))
        && pattern(seed, words.len()).starts_with(rest)
}

/// Heap memory that only grows, so that samples after the first take no page faults.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Buffer {
    fn reserve(&mut self, len: usize) -> Result<&mut [u8]> {
        if self.0.len() < len + ALIGN {
            self.0 = Vec::new();
            self.0.try_reserve_exact(len + ALIGN)?;
            self.0.resize(len + ALIGN, 0);
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() % ALIGN;
        Ok(&mut self.0[padding..][..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_or_an_earlier_run_fails_verification() {
        for len in [1, 8, 21] {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 4);
            assert!(holds(&bytes, 4) && !holds(&bytes, 6));
            for at in 0..len {
                bytes[at] ^= 1;
                assert!(!holds(&bytes, 4));
                bytes[at] ^= 1;
            }
        }
    }
}
