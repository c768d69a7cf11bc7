//! CUDA IPC as an [`Rma`]: the sender exposes a handle, and the receiver maps it and copies.

mod counters;
mod exports;
#[cfg(fuzzing)]
pub mod fuzzing;
mod key;
mod mappings;
mod receive;
mod transfer;

use std::collections::{HashMap, TryReserveError, VecDeque};
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use btl::{
    Access, Completion, Declined, Exposure, HostId, Inspect, Note, Outcome, Peer, Reading, Region,
    Rma, Secret, Token,
};
pub use counters::IpcCounters;

use self::exports::Exports;
use self::key::{Extent, IpcKey};
use self::mappings::Mappings;
use self::receive::{Get, Running};
use crate::Cuda;
use crate::device::StreamRole;
use crate::driver::{self, Driver, Part};
use crate::negotiation::{Negotiator, Offer, Refusal};
use crate::pointer::Prepared;

/// Copies device memory of another process on this host into device or host memory of this one.
///
/// Keys may go to any peer. They and the notes of refusals carry the whole
/// [negotiation](crate::negotiation), so pass each note to [`Rma::withdraw`]. Whatever is
/// declined, stage through [`Cuda`]. Only [`Access::Get`] is provided.
///
/// A key lets its holder read and write the whole allocation until that is freed, and with it
/// whatever shares the allocation's 2 MiB block.
#[derive(Debug)]
pub struct Ipc {
    cuda: Arc<Cuda>,
    process: u64,
    negotiator: Negotiator,
    counters: IpcCounters,
    /// The latest thing that went wrong, for [`Inspect::dump`].
    last_error: Option<btl::Error>,

    exports: Exports,
    /// Numbered by the count of offers.
    exposures: HashMap<Exposure, (Peer, Offer)>,

    mappings: Mappings,
    /// One queue for each [`StreamRole::Peer`]. Only its oldest transfer needs polling.
    running: [VecDeque<Running>; StreamRole::PEERS],
    /// Gets that wait for a mapping to fall idle.
    waiting: VecDeque<Get>,
    ended: VecDeque<Completion>,
}

impl Ipc {
    /// A provider for a process on `host`, with the settings of `cuda`. It calls the driver only
    /// when it is given a device buffer or a key.
    pub fn new(cuda: Arc<Cuda>, host: HostId) -> btl::Result<Self> {
        Ok(Self {
            process: this_process()?,
            negotiator: Negotiator::new(host, cuda.config.attempts),
            counters: IpcCounters::default(),
            last_error: None,
            exports: Exports::default(),
            exposures: HashMap::new(),
            mappings: Mappings::new(&cuda.config),
            running: Default::default(),
            waiting: VecDeque::new(),
            ended: VecDeque::new(),
            cuda,
        })
    }

    /// The counters now.
    pub fn stats(&self) -> IpcCounters {
        let cache = self.mappings.stats();
        IpcCounters {
            opens: cache.total_registrations,
            mapping_hits: cache.hits,
            mapping_evictions: cache.evictions,
            mapping_invalidations: cache.invalidations,
            mappings: cache.registrations as u64,
            mapped_bytes: cache.bytes as u64,
            ..self.counters
        }
    }

    /// Whether IPC is turned on, and the driver, if there is one, has the functions for it.
    fn is_usable(&self, driver: Option<&Driver>) -> bool {
        let complete =
            |driver: &Driver| driver.supports(Part::Core).and(driver.supports(Part::Ipc));
        self.cuda.config.ipc && driver.is_none_or(|driver| complete(driver).is_ok())
    }

    /// Makes room for an offer to `peer`.
    fn reserve_exposure(&mut self, peer: Peer) -> Result<(), TryReserveError> {
        self.negotiator.add_peer(peer)?;
        self.exports.reserve()?;
        self.exposures.try_reserve(1)
    }

    /// A note would take memory too. Without one, a sender understands "not now".
    #[cold]
    fn no_memory(&mut self) -> Declined {
        self.counters.out_of_memory += 1;
        Declined::default()
    }

    /// The offer and key for `region`, or `None` with the reason counted.
    ///
    /// # Safety
    ///
    /// The region stays allocated during the call.
    unsafe fn offer(
        &mut self,
        peer: Peer,
        region: Region<'_>,
    ) -> btl::Result<Option<(Offer, IpcKey)>> {
        let (driver, address) = (driver::required()?, region.address.addr());
        if !self.is_usable(Some(driver)) {
            self.counters.withheld += 1;
            return Ok(None);
        }
        // SAFETY: as the caller promises.
        let memory = unsafe { Prepared::at(driver, address) }?;
        if !memory.is_plain || !memory.located.holds(address, region.len) {
            self.counters.unshareable += 1;
            return Ok(None);
        }
        let source = self.cuda.gpu(driver, memory.located.ordinal)?.id;
        let Ok(offer) = self.negotiator.offer(peer, source) else {
            self.counters.withheld += 1;
            return Ok(None);
        };
        let (allocation, handle) =
            (memory.located.allocation, self.exports.handle(driver, &memory)?);
        let key = IpcKey {
            process: self.process,
            handle,
            allocation: Extent::new(allocation.base, allocation.len),
            buffer_id: allocation.id,
            region: Extent::new(address - allocation.base, region.len),
            frees: self.exports.frees,
        };
        Ok(Some((offer, key)))
    }
}

/// The same for all providers in this process, since the driver will not open our own handles.
fn this_process() -> btl::Result<u64> {
    static NONCE: OnceLock<u64> = OnceLock::new();
    let [fresh, _]: [u64; 2] = bytemuck::cast(Secret::random()?.0);
    // A forked child inherits the nonce.
    Ok(NONCE.get_or_init(|| fresh) ^ u64::from(std::process::id()))
}

fn is_cuda(region: &Region<'_>) -> bool {
    region.memory.is_some_and(|memory| memory.family() == Cuda::FAMILY)
}

// SAFETY: a key gives away one allocation's block, as documented, and peers only read through it.
// A transfer writes only its target, completes only once its event has, and is waited for when
// the provider is dropped.
unsafe impl Rma for Ipc {
    unsafe fn expose(
        &mut self,
        peer: Peer,
        region: Region<'_>,
        access: Access,
    ) -> Result<(Exposure, Note), Declined> {
        if access != Access::Get || !is_cuda(&region) {
            return Err(Declined::default());
        }
        self.reserve_exposure(peer).map_err(|_| self.no_memory())?;
        // SAFETY: the region stays valid until it is withdrawn.
        let offered = unsafe { self.offer(peer, region) }.unwrap_or_else(|error| {
            self.counters.unshareable += 1;
            self.last_error = Some(error);
            None
        });
        let (offer, key) = offered.ok_or_else(Declined::default)?;
        self.counters.offers += 1;
        let exposure = Exposure(self.counters.offers);
        self.exposures.insert(exposure, (peer, offer));
        Ok((exposure, key.behind(&offer)))
    }

    fn withdraw(&mut self, exposure: Exposure, outcome: Outcome<'_>) -> Poll<()> {
        if let Some((peer, offer)) = self.exposures.remove(&exposure) {
            match outcome {
                Outcome::Released => self.negotiator.accepted(peer),
                Outcome::Refused(note) => {
                    self.counters.offers_refused += 1;
                    self.negotiator.refused(peer, &offer, Refusal::parse(note));
                }
                // Our mappings would keep a dead peer's memory allocated.
                _ => self.mappings.forget(peer),
            }
        }
        Poll::Ready(())
    }

    unsafe fn get(
        &mut self,
        peer: Peer,
        key: &[u8],
        offset: u64,
        into: Region<'_>,
        token: Token,
    ) -> Result<(), Declined> {
        self.reserve_get(peer).map_err(|_| self.no_memory())?;
        // SAFETY: our caller's promises are the ones required.
        unsafe { self.accept(peer, key, offset, into, token) }.map_err(|why| self.decline(why))
    }

    unsafe fn put(
        &mut self,
        _: Peer,
        _: &[u8],
        _: u64,
        _: Region<'_>,
        _: Token,
    ) -> Result<(), Declined> {
        Err(Declined::default())
    }

    fn completed(&mut self) -> Option<Completion> {
        if self.ended.is_empty() {
            self.progress();
        }
        self.ended.pop_front()
    }
}

impl Inspect for Ipc {
    fn family(&self) -> &'static str {
        "cuda_ipc"
    }

    fn counters(&self) -> Vec<Reading> {
        self.stats().readings()
    }

    fn dump(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        for (peer, offer) in self.exposures.values() {
            writeln!(out, "offered to {peer} from {}", offer.source())?;
        }
        for running in self.running.iter().flatten() {
            writeln!(out, "copying {}", running.get)?;
        }
        for get in &self.waiting {
            writeln!(out, "waiting to map {get}")?;
        }
        self.last_error.iter().try_for_each(|error| writeln!(out, "latest failure: {error}"))
    }
}
