//! Registering the caller's memory, host or device, through a cache.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use btl::{Allocation, Declined, Memory, Region};
use rdma_core_sys as sys;
use regcache::{Access, Cache, Guard, Policy, Registrar, Request};

use crate::counters::Counters;
use crate::ib::{Domain, Mr};
use crate::memlock::is_exhausted;

/// Windows may be bound to the region. Its own key then needs no remote rights.
pub(crate) const BINDABLE: Access = Access::from_bits_retain(1 << 16);

/// A buffer that is not the host's.
pub(crate) struct DeviceBuffer {
    memory: Arc<dyn Memory>,
    allocation: Allocation,
}

/// A buffer that the device can use for as long as this lives.
pub(crate) struct Pinned {
    pub(crate) region: Guard<Pinner>,
    pub(crate) range: Range<usize>,
    device: Option<DeviceBuffer>,
}

impl Pinned {
    /// Makes what the network has written visible to the buffer's owner.
    pub(crate) fn flush(&self, counters: &mut Counters) -> btl::Result<()> {
        let Some(DeviceBuffer { memory, allocation }) = &self.device else { return Ok(()) };
        counters.device_flushes += 1;
        memory.flush(allocation)
    }
}

pub(crate) struct Pinner {
    domain: Arc<Domain>,
    by_dma_buf: AtomicU64,
    by_peer_memory: AtomicU64,
}

impl Registrar for Pinner {
    type Registration = Mr;
    type Argument = Option<DeviceBuffer>;
    type Error = io::Error;

    fn register(
        &self,
        range: Range<usize>,
        access: Access,
        device: &Self::Argument,
    ) -> io::Result<Mr> {
        let rights = [
            (Access::LOCAL_WRITE, sys::IBV_ACCESS_LOCAL_WRITE),
            (Access::REMOTE_WRITE, sys::IBV_ACCESS_REMOTE_WRITE),
            (Access::REMOTE_READ, sys::IBV_ACCESS_REMOTE_READ),
            (BINDABLE, sys::IBV_ACCESS_MW_BIND),
        ];
        let flags =
            rights.iter().filter(|right| access.contains(right.0)).map(|right| right.1).sum();
        let Some(DeviceBuffer { memory, allocation }) = device else {
            return Mr::new(&self.domain, range, flags);
        };
        let buffer = memory.export(allocation).map_err(io::Error::other)?;
        match buffer.map(|buffer| Mr::from_dma_buf(&self.domain, &buffer, range.clone(), flags)) {
            Some(Ok(region)) => {
                self.by_dma_buf.fetch_add(1, Relaxed);
                Ok(region)
            }
            Some(Err(error)) if is_exhausted(&error) => Err(error),
            // A card that cannot import a dma-buf may still have a peer-memory driver.
            Some(Err(_)) | None => {
                let region = Mr::new(&self.domain, range, flags)?;
                self.by_peer_memory.fetch_add(1, Relaxed);
                Ok(region)
            }
        }
    }

    fn is_exhausted(&self, error: &io::Error) -> bool {
        is_exhausted(error)
    }
}

pub(crate) struct Registry {
    pub(crate) cache: Cache<Pinner>,
}

impl Registry {
    pub(crate) fn new(domain: &Arc<Domain>, keep: bool, max_bytes: usize) -> Self {
        let (by_dma_buf, by_peer_memory) = Default::default();
        let pinner = Pinner { domain: domain.clone(), by_dma_buf, by_peer_memory };
        let config = regcache::Config::new(if keep { Policy::Watch } else { Policy::Uncached });
        Self { cache: Cache::new(pinner, config.max_bytes(max_bytes)) }
    }

    pub(crate) fn pin(
        &self,
        region: Region<'_>,
        access: Access,
        counters: &mut Counters,
    ) -> Result<Pinned, Declined> {
        use regcache::Error::{Exhausted, MaxBytes};
        let start = region.address.expose_provenance();
        let range = start..start.saturating_add(region.len);
        let mut request = Request::new(start, region.len, access);
        let mut device = None;
        if let Some(memory) = region.memory {
            let holds =
                |found: &Allocation| found.base <= start && range.end - found.base <= found.len;
            let Some(allocation) = memory.classify(region.address).filter(holds) else {
                return decline(&mut counters.declined_registration);
            };
            let whole = allocation.base..allocation.base + allocation.len;
            request = request.id(allocation.id).within(whole);
            device = Some(DeviceBuffer { memory: memory.clone(), allocation });
        }
        match self.cache.get_with(request, &device) {
            Ok(region) => Ok(Pinned { region, range, device }),
            Err(Exhausted { .. } | MaxBytes { .. }) => decline(&mut counters.declined_memlock),
            Err(_) => decline(&mut counters.declined_registration),
        }
    }

    /// Fills in the counters that the cache keeps.
    pub(crate) fn count(&self, counters: &mut Counters) {
        let (stats, pinner) = (self.cache.stats(), self.cache.registrar());
        counters.cache_hits = stats.hits;
        counters.cache_misses = stats.misses;
        counters.cache_invalidations = stats.invalidations;
        counters.registered_bytes = stats.bytes as u64;
        counters.dmabuf_registrations = pinner.by_dma_buf.load(Relaxed);
        counters.peer_memory_registrations = pinner.by_peer_memory.load(Relaxed);
    }
}

/// Declines, for the reason that `counter` counts.
pub(crate) fn decline<T>(counter: &mut u64) -> Result<T, Declined> {
    *counter += 1;
    Err(Declined::default())
}
