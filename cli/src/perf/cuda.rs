//! `lat` and `bw` on GPU memory, each in three ways.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use pml::{Rank, Raw, Worker};

use super::comm::{Comm, DATA};
use super::data::{fill, verify};
use super::results::Sampler;
use super::row::{Kind, Row, WINDOW};

pub(super) const USUAL_ROWS: &str = "lat-8,lat-64K,lat-1M,bw-64K,bw-4M";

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
    comm: Comm<'w>,
    stream: Arc<CudaStream>,
    /// Outgoing and incoming, kept between the samples of one row and way so that they stay mapped.
    buffers: Option<(Row, Way, [CudaSlice<u8>; 2])>,
    route: &'static str,
}

impl<'w> Workloads<'w> {
    /// `worker` is rank 0 or 1 of a job of two. Each takes a GPU of its own if it sees two.
    pub(super) fn new(worker: &'w Worker, rows: &[Row]) -> Result<Self> {
        ensure!(worker.size() == 2, "GPU memory is measured between two ranks");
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
        Ok(Self { comm: Comm::new(worker), stream, buffers: None, route: "" })
    }

    fn run_once(&mut self, row: Row, way: Way, iterations: u64) -> Result<Duration> {
        self.comm.run += 1;
        let comm @ Comm { worker, peer, .. } = self.comm;
        let (first, stream) = (comm.rank == 0, Arc::clone(&self.stream));
        let allocate = || match way {
            Way::Pooled => stream.alloc_zeros(row.size),
            _ => pml::cudarc_0_19::alloc_zeros(&stream, row.size),
        };
        let [mut out, mut into] = match self.buffers.take() {
            Some((its_row, its_way, buffers)) if (its_row, its_way) == (row, way) => buffers,
            _ => [allocate()?, allocate()?],
        };
        let mut data = vec![0; row.size];
        fill(&mut data, comm.seed_to(peer));
        stream.memcpy_htod(&data, &mut out)?;
        stream.synchronize()?;

        let before = worker.snapshot()?;
        worker.barrier()?;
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
        worker.barrier()?;

        let (receives, seed) = match way {
            Way::Bare => (first, comm.seed_to(peer)),
            _ => (!first || row.kind == Kind::Lat, comm.seed_from(peer)),
        };
        if receives {
            verify(&stream.clone_dtoh(&into)?, seed)?;
        }

        // The name comes from what happened, since the machine may rule a route out.
        let counted = worker.snapshot()?.since(&before);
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
        let Comm { worker, rank, peer, .. } = self.comm;
        if rank == 0 {
            worker.send((peer, DATA), &out)?;
        }
        worker.recv((peer, DATA), &mut into)?;
        if rank == 1 {
            worker.send((peer, DATA), &out)?;
        }
        Ok(())
    }

    fn window(&self, buffer: Raw) -> Result<()> {
        let comm @ Comm { worker, rank, peer, .. } = self.comm;
        let start = |_| match rank {
            0 => worker.isend((peer, DATA), buffer),
            _ => worker.irecv((peer, DATA), buffer),
        };
        for request in std::array::from_fn::<_, WINDOW, _>(start) {
            request.wait().map_err(pml::Error::from)?;
        }
        Ok(comm.signal_from(1)?)
    }
}

impl Sampler for Workloads<'_> {
    const WAYS: usize = WAYS.len();

    fn sample_way(&mut self, row: Row, way: usize, iterations: u64) -> Duration {
        let time = self.run_once(row, WAYS[way], iterations);
        time.unwrap_or_else(|error| self.comm.abort(&error.context(row)))
    }

    fn route(&self) -> Option<&'static str> {
        Some(self.route)
    }

    fn gpu(&self) -> Option<String> {
        self.stream.context().name().ok()
    }
}
