//! One rank's place among the others, and the signals that keep them in step.
//!
//! `xtask/src/bench/comm.h` is the same for any MPI.

use std::time::Instant;

use pml::{
    Dest, Exclusive, Handle, Holder, Pattern, Rank, Raw, Request, Result, Shared, Sharing, Tag,
    Worker,
};

pub(super) const DATA: Tag = Tag(0);
const SIGNAL: Tag = Tag(1);
/// `deep` and `threads` take tags from here up.
pub(super) const FIRST_DEEP: u32 = 2;

/// What differs between a worker and a handle.
pub(super) trait Mode: Sharing + Sized + 'static {
    type Holder<'w>: Holder;

    fn isend(worker: &Worker<Self>, dest: Dest, data: Raw) -> Request<Self::Holder<'_>, Raw>;
    fn irecv(worker: &Worker<Self>, from: Pattern, into: Raw) -> Request<Self::Holder<'_>, Raw>;
    fn as_handle(worker: &Worker<Self>) -> Option<&Handle>;
}

impl Mode for Exclusive {
    type Holder<'w> = &'w Worker;

    #[inline(always)]
    fn isend(worker: &Worker, dest: Dest, data: Raw) -> Request<&Worker, Raw> {
        worker.isend(dest, data)
    }

    #[inline(always)]
    fn irecv(worker: &Worker, from: Pattern, into: Raw) -> Request<&Worker, Raw> {
        worker.irecv(from, into)
    }

    fn as_handle(_: &Worker) -> Option<&Handle> {
        None
    }
}

impl Mode for Shared {
    type Holder<'w> = Handle;

    #[inline(always)]
    fn isend(handle: &Handle, dest: Dest, data: Raw) -> Request<Handle, Raw> {
        handle.isend(dest, data)
    }

    #[inline(always)]
    fn irecv(handle: &Handle, from: Pattern, into: Raw) -> Request<Handle, Raw> {
        handle.irecv(from, into)
    }

    fn as_handle(handle: &Handle) -> Option<&Handle> {
        Some(handle)
    }
}

pub(super) struct Comm<'w, M: Mode = Exclusive> {
    pub(super) worker: &'w Worker<M>,
    pub(super) rank: u32,
    /// The next rank round the ring: in a job of two, the other.
    pub(super) peer: Rank,
    /// Counts runs, so that no run's data can pass for another's.
    pub(super) run: u64,
}

impl<M: Mode> Clone for Comm<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: Mode> Copy for Comm<'_, M> {}

impl<'w, M: Mode> Comm<'w, M> {
    pub(super) fn new(worker: &'w Worker<M>) -> Self {
        let Rank(rank) = worker.rank();
        Self { worker, rank, peer: Rank((rank + 1) % worker.size()), run: 0 }
    }

    /// The ranks `distance` ahead and behind, round the ring.
    pub(super) fn neighbours(self, distance: u32) -> (Rank, Rank) {
        let ranks = self.worker.size();
        (Rank((self.rank + distance) % ranks), Rank((self.rank + ranks - distance) % ranks))
    }

    /// One byte from rank `from` to the other of two.
    pub(super) fn signal_from(self, from: u32) -> Result<()> {
        if self.rank == from {
            self.worker.send((self.peer, SIGNAL), &[0u8])
        } else {
            self.worker.recv((self.peer, SIGNAL), &mut [0u8]).map(drop)
        }
    }

    /// Passes a byte round the ring. When it is back at rank 0, every rank has been here.
    pub(super) fn barrier(self) -> Result<()> {
        let (next, previous) = self.neighbours(1);
        if self.rank == 0 {
            self.worker.send((next, SIGNAL), &[0u8])?;
        }
        self.worker.recv((previous, SIGNAL), &mut [0u8])?;
        if self.rank != 0 {
            self.worker.send((next, SIGNAL), &[0u8])?;
        }
        Ok(())
    }

    /// Reads the clock, which rank 0 does once all are ready.
    pub(super) fn start(self) -> Result<Instant> {
        self.barrier().map(|()| Instant::now())
    }

    /// The seed of what this rank sends to `receiver` in this run.
    pub(super) fn seed_to(self, receiver: Rank) -> u64 {
        self.seed(Rank(self.rank), receiver)
    }

    /// The seed of what `sender` sends to this rank in this run.
    pub(super) fn seed_from(self, sender: Rank) -> u64 {
        self.seed(sender, Rank(self.rank))
    }

    pub(super) fn seed(self, sender: Rank, receiver: Rank) -> u64 {
        let ranks = u64::from(self.worker.size());
        (self.run * ranks + u64::from(sender.0)) * ranks + u64::from(receiver.0)
    }

    /// Ends the job after a failure, so that no operation in flight outlives its buffer.
    pub(super) fn abort(self, error: &anyhow::Error) -> ! {
        eprintln!("tagwire: rank {}: {error:#}", self.rank);
        self.worker.abort(1, "a workload failed")
    }
}
