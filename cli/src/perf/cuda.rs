//! `lat` and `bw` on GPU memory, each in three ways.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use pml::{Rank, Raw, Tag, Worker};

use super::row::{Kind, Row, WINDOW};
use super::survey::Sampler;
use super::workloads::{fill, holds};

pub(super) const USUAL_ROWS: &str = "lat-8,lat-64K,lat-1M,bw-64K,bw-4M";

const DATA: Tag = Tag(0);
const SIGNAL: Tag = Tag(1);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// Messages from memory that IPC and GPUDirect RDMA accept.
    Shareable,
    /// Messages from cudarc's ordinary buffers, which they do not.
    Pooled,
    /// No messages: rank 0 copies between two buffers on its GPU.
    Bare,
}

const WAYS: [Way; 3] = [Way::Shareable, Way::Pooled, Way::Bare];

/// One rank's half of the workloads.
pub(super) struct Workloads<'w> {
    worker: &'w Worker,
    peer: Rank,
    stream: Arc<CudaStream>,
    /// Outgoing and incoming, kept between the samples of one row and way so that they stay mapped.
    buffers: Option<(Row, Way, [CudaSlice<u8>; 2])>,
    /// Counts runs, so that no run's data can pass for another's.
    run: u64,
    route: &'static str,
}

impl<'w> Workloads<'w> {
    /// `worker` is rank 0 or 1 of a job of two. Each takes a GPU of its own if it sees two.
    pub(super) fn new(worker: &'w Worker, rows: &[Row]) -> Result<Self> {
        if let Some(row) =
            rows.iter().find(|row| !matches!(row.kind, Kind::Lat | Kind::Bw) || row.size == 0)
        {
            bail!("`{row}` cannot run on a GPU; use lat or bw, with at least one byte");
        }
        // cudarc would panic without a driver.
        let memory = worker.components()?.into_iter().rfind(|it| it.name == "device memory");
        if let Some(off) = memory.filter(|memory| !memory.enabled) {
            bail!("cannot use GPU memory: {}", off.note);
        }
        let Rank(rank) = worker.rank();
        let gpus = CudaContext::device_count().context("cannot start CUDA")?;
        let context =
            CudaContext::new(usize::from(rank == 1 && gpus > 1)).context("cannot open a GPU")?;
        let stream = context.default_stream();
        Ok(Self { worker, peer: Rank(1 - rank), stream, buffers: None, run: 0, route: "" })
    }

    fn run_once(&mut self, row: Row, way: Way, iterations: u64) -> Result<Duration> {
        let (first, stream) = (self.peer == Rank(1), Arc::clone(&self.stream));
        let allocate = || match way {
            Way::Pooled => stream.alloc_zeros(row.size),
            _ => pml::cuda::alloc_zeros(&stream, row.size),
        };
        let [mut out, mut into] = match self.buffers.take() {
            Some((its_row, its_way, buffers)) if (its_row, its_way) == (row, way) => buffers,
            _ => [allocate()?, allocate()?],
        };
        self.run += 1;
        let seed = |rank: Rank| 2 * self.run + u64::from(rank.0);
        let mut data = vec![0; row.size];
        fill(&mut data, seed(self.worker.rank()));
        stream.memcpy_htod(&data, &mut out)?;
        stream.synchronize()?;

        let before = self.worker.snapshot()?;
        self.worker.barrier()?;
        let began = Instant::now();
        for _ in 0..iterations {
            match (way, row.kind) {
                (Way::Bare, _) if !first => break,
                (Way::Bare, Kind::Lat) => (0..2).try_for_each(|_| self.copy(&out, &mut into, 1))?,
                (Way::Bare, _) => self.copy(&out, &mut into, WINDOW)?,
                (_, Kind::Lat) => self.ping_pong(self.raw(&out), self.raw(&into))?,
                _ => self.window(self.raw(if first { &out } else { &into }))?,
            }
        }
        let time = began.elapsed();
        self.worker.barrier()?;

        let (receives, sender) = match way {
            Way::Bare => (first, self.worker.rank()),
            _ => (!first || row.kind == Kind::Lat, self.peer),
        };
        ensure!(
            !receives || holds(&stream.clone_dtoh(&into)?, seed(sender)),
            "received wrong data"
        );

        // The name comes from what happened, since the machine may rule a route out.
        let counted = self.worker.snapshot()?.since(&before);
        let count = |name| counted.total(name).unwrap_or(0);
        self.route = match way {
            Way::Bare => "copy",
            _ if count("cuda_staged_out_bytes") > 0 => "staged",
            _ if count("cuda_ipc_offers") > count("cuda_ipc_offers_refused") => "ipc",
            _ => "gpudirect",
        };
        self.buffers = Some((row, way, [out, into]));
        Ok(time)
    }

    /// By address, as a C program would, which spares each message a wait for the stream.
    fn raw(&self, buffer: &CudaSlice<u8>) -> Raw {
        // SAFETY: the stream is idle, and the buffer is left alone until every operation has
        // finished or the job has ended. Receives that overlap write the same bytes.
        unsafe { Raw::new(buffer.device_ptr(&self.stream).0 as *mut u8, buffer.len()) }
    }

    fn copy(&self, from: &CudaSlice<u8>, to: &mut CudaSlice<u8>, times: usize) -> Result<()> {
        (0..times).try_for_each(|_| self.stream.memcpy_dtod(from, to))?;
        Ok(self.stream.synchronize()?)
    }

    fn ping_pong(&self, out: Raw, mut into: Raw) -> Result<()> {
        let data = (self.peer, DATA);
        if self.peer == Rank(1) {
            self.worker.send(data, &out)?;
        }
        self.worker.recv(data, &mut into)?;
        if self.peer == Rank(0) {
            self.worker.send(data, &out)?;
        }
        Ok(())
    }

    fn window(&self, buffer: Raw) -> Result<()> {
        let (worker, data, sends) = (self.worker, (self.peer, DATA), self.peer == Rank(1));
        let start = |_| if sends { worker.isend(data, buffer) } else { worker.irecv(data, buffer) };
        for request in std::array::from_fn::<_, WINDOW, _>(start) {
            request.wait().map_err(pml::Error::from)?;
        }
        let signal = (self.peer, SIGNAL);
        Ok(if sends {
            worker.recv(signal, &mut [0u8]).map(drop)
        } else {
            worker.send(signal, &[0u8])
        }?)
    }
}

impl Sampler for Workloads<'_> {
    const WAYS: usize = WAYS.len();

    fn sample_way(&mut self, row: Row, way: usize, iterations: u64) -> Duration {
        self.run_once(row, WAYS[way], iterations).unwrap_or_else(|error| {
            eprintln!("tagwire: {row} on {}: {error:#}", self.worker.rank());
            self.worker.abort(1, "a workload failed")
        })
    }

    fn route(&self) -> Option<&'static str> {
        Some(self.route)
    }

    fn gpu(&self) -> Option<String> {
        self.stream.context().name().ok()
    }
}
