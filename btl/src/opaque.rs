//! A kind of memory, for tests, that faults when the host touches it.
//!
//! Its addresses are an inaccessible mapping, and its bytes are kept elsewhere. Like a GPU's
//! memory, it reuses addresses, and its copies finish late.
//!
//! ```
//! use btl::Memory;
//! use btl::opaque::{Config, OpaqueMemory};
//!
//! let memory = OpaqueMemory::new(Config::default())?;
//! let buffer = memory.allocate(5)?;
//! // SAFETY: the buffer outlives the copy, and nothing else uses it.
//! let mut copy = unsafe { memory.write(buffer.address(), b"hello") }?;
//! assert_ne!(buffer.download(), b"hello");
//! while copy.poll().is_pending() {}
//! assert_eq!(buffer.download(), b"hello");
//! # Ok::<(), btl::Error>(())
//! ```

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::{fmt, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Allocation, Error, ErrorKind, Inspect, Memory, Reading, Region, Result, Staged};

/// The alignment of allocations.
const ALIGN: usize = 256;

/// What a new allocation holds.
const FRESH: u8 = 0xcd;

/// What an [`OpaqueMemory`] is like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The bytes of address space to reserve. By default 1 GiB.
    pub capacity: usize,
    /// The longest copy. By default 64 KiB.
    pub piece: usize,
    /// How many polls find a copy pending before its data moves. By default 3.
    pub delay: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self { capacity: 1 << 30, piece: 64 << 10, delay: 3 }
    }
}

/// Where a copy fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// `read` or `write` returns the error.
    AtStart,
    /// The copy starts, and its last poll returns the error.
    AtEnd,
}

crate::counters! {
    struct Counters {
        /// Copies started towards the host.
        reads: Counter,
        /// Copies started from the host.
        writes: Counter,
        /// Copies started and not ended.
        in_flight: State,
        /// Most copies in flight at once.
        most_in_flight: HighWater,
        /// Copies longer than a piece, outside any allocation, or outliving theirs.
        misuses: Counter,
    }
}

/// Memory that the host cannot touch. Clones are the same memory.
#[derive(Debug, Clone)]
pub struct OpaqueMemory(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: Config,
    base: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Live allocations by address.
    blocks: BTreeMap<usize, Block>,
    last_id: u64,
    /// How copies fail, and how many succeed first.
    failure: Option<(Failure, u64)>,
    counters: Counters,
}

#[derive(Debug)]
struct Block {
    id: u64,
    bytes: Vec<u8>,
}

impl State {
    fn allocation(&self, address: usize) -> Option<Allocation> {
        let (&base, Block { id, bytes }) = self.blocks.range(..=address).next_back()?;
        (address - base < bytes.len()).then_some(Allocation { base, len: bytes.len(), id: *id })
    }

    /// The `len` bytes at `address`, if they lie in `allocation` and it is still live.
    fn bytes(&mut self, allocation: Allocation, address: usize, len: usize) -> Option<&mut [u8]> {
        let block = self.blocks.get_mut(&allocation.base).filter(|b| b.id == allocation.id)?;
        block.bytes.get_mut(address - allocation.base..)?.get_mut(..len)
    }

    fn misuse(&mut self, what: &str) -> Error {
        self.counters.misuses += 1;
        Error::new(ErrorKind::Invalid, format!("a copy of opaque memory {what}"))
    }

    fn next_failure(&mut self) -> Option<Failure> {
        let (failure, spared) = self.failure.as_mut()?;
        let due = *spared == 0;
        *spared = spared.saturating_sub(1);
        due.then_some(*failure)
    }
}

fn injected() -> Error {
    Error::new(ErrorKind::System, "a copy of opaque memory was made to fail")
}

impl OpaqueMemory {
    /// Reserves the addresses, which costs no memory.
    ///
    /// # Errors
    ///
    /// The capacity or piece is 0, or there is not that much address space.
    pub fn new(config: Config) -> Result<Self> {
        if config.piece == 0 {
            return Err(Error::new(ErrorKind::Invalid, "a piece must be at least one byte"));
        }
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice, replaces nothing.
        let base =
            unsafe { mmap_anonymous(ptr::null_mut(), config.capacity, ProtFlags::empty(), flags) }
                .map_err(|error| Error::os("reserving addresses for opaque memory", error))?;
        Ok(Self(Arc::new(Shared { config, base: base.addr(), state: Mutex::default() })))
    }

    /// `len` bytes at the lowest free address, under an id never used before.
    ///
    /// # Errors
    ///
    /// The capacity is used up.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let mut state = self.state();
        // An empty allocation still takes an address.
        let (mut base, needed) = (self.0.base, len.max(1));
        for (&start, block) in &state.blocks {
            if start - base >= needed {
                break;
            }
            base = start + block.bytes.len().max(1).next_multiple_of(ALIGN);
        }
        if needed > self.0.config.capacity.saturating_sub(base - self.0.base) {
            let message = format!("no room for {len} bytes of opaque memory; raise its capacity");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        state.last_id += 1;
        let id = state.last_id;
        state.blocks.insert(base, Block { id, bytes: vec![FRESH; len] });
        let allocation = Allocation { base, len, id };
        Ok(Buffer { owner: self.clone(), erased: Arc::new(self.clone()), allocation })
    }

    /// Lets the next `after` copies succeed, and fails all later ones until [`mend`](Self::mend).
    pub fn fail(&self, failure: Failure, after: u64) {
        self.state().failure = Some((failure, after));
    }

    /// Lets copies that start from now on succeed.
    pub fn mend(&self) {
        self.state().failure = None;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self, address: usize, staging: Vec<u8>, to_host: bool) -> Result<Box<dyn Staged>> {
        let mut state = self.state();
        if staging.len() > self.0.config.piece {
            return Err(state.misuse("is longer than a piece"));
        }
        let allocation = state.allocation(address);
        let allocation = allocation
            .filter(|&allocation| state.bytes(allocation, address, staging.len()).is_some())
            .ok_or_else(|| state.misuse("is not inside one allocation"))?;
        let doomed = match state.next_failure() {
            Some(Failure::AtStart) => return Err(injected()),
            failure => failure.is_some(),
        };
        let counters = &mut state.counters;
        *(if to_host { &mut counters.reads } else { &mut counters.writes }) += 1;
        counters.in_flight += 1;
        counters.most_in_flight = counters.most_in_flight.max(counters.in_flight);
        Ok(Box::new(LateCopy {
            memory: self.clone(),
            allocation,
            address,
            staging,
            to_host,
            doomed,
            delay: self.0.config.delay,
            outcome: None,
        }))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing can refer to its bytes.
        let _ = unsafe { munmap(ptr::without_provenance_mut(self.base), self.config.capacity) };
    }
}

impl Inspect for OpaqueMemory {
    fn family(&self) -> &'static str {
        "opaque"
    }

    fn counters(&self) -> Vec<Reading> {
        self.state().counters.readings()
    }
}

// SAFETY: every live block is found. A copy touches only its range of a block, once, no later than
// its drop. Ids only grow.
unsafe impl Memory for OpaqueMemory {
    fn classify(&self, address: *const u8) -> Option<Allocation> {
        self.state().allocation(address.addr())
    }

    fn piece(&self) -> usize {
        self.0.config.piece
    }

    unsafe fn read(&self, from: *const u8, len: usize) -> Result<Box<dyn Staged>> {
        self.start(from.addr(), vec![0; len], true)
    }

    unsafe fn write(&self, to: *mut u8, data: &[u8]) -> Result<Box<dyn Staged>> {
        self.start(to.addr(), data.to_vec(), false)
    }
}

/// A copy whose data moves only when it ends.
struct LateCopy {
    memory: OpaqueMemory,
    allocation: Allocation,
    address: usize,
    staging: Vec<u8>,
    to_host: bool,
    doomed: bool,
    delay: u32,
    outcome: Option<Result<()>>,
}

impl LateCopy {
    fn end(&mut self) -> Result<()> {
        let outcome = self.outcome.get_or_insert_with(|| {
            let mut state = self.memory.state();
            state.counters.in_flight -= 1;
            match state.bytes(self.allocation, self.address, self.staging.len()) {
                None => return Err(state.misuse("outlived its allocation")),
                Some(_) if self.doomed => return Err(injected()),
                Some(bytes) if self.to_host => self.staging.copy_from_slice(bytes),
                Some(bytes) => bytes.copy_from_slice(&self.staging),
            }
            Ok(())
        });
        outcome.clone()
    }
}

impl Staged for LateCopy {
    fn poll(&mut self) -> Poll<Result<&[u8]>> {
        if self.delay > 0 {
            self.delay -= 1;
            return Poll::Pending;
        }
        Poll::Ready(self.end().map(|()| &self.staging[..]))
    }
}

impl Drop for LateCopy {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// An allocation of [`OpaqueMemory`]. Dropping it frees its addresses for the next one.
pub struct Buffer {
    owner: OpaqueMemory,
    /// The same memory, in the form that a [`Region`] borrows.
    erased: Arc<dyn Memory>,
    allocation: Allocation,
}

impl Buffer {
    /// The first byte, which faults if the host reads or writes it.
    pub fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.allocation.base)
    }

    /// The whole buffer.
    pub fn region(&self) -> Region<'_> {
        Region::foreign(self.address(), self.allocation.len, &self.erased)
    }

    /// Writes `data` at `offset`, at once and uncounted.
    ///
    /// # Panics
    ///
    /// If the data does not fit.
    pub fn upload(&self, offset: usize, data: &[u8]) {
        self.with_bytes(|bytes| bytes[offset..][..data.len()].copy_from_slice(data));
    }

    /// What the buffer holds now, without the effect of any copy that is still pending.
    pub fn download(&self) -> Vec<u8> {
        self.with_bytes(|bytes| bytes.to_vec())
    }

    fn with_bytes<T>(&self, use_them: impl FnOnce(&mut [u8]) -> T) -> T {
        let Allocation { base, len, .. } = self.allocation;
        use_them(self.owner.state().bytes(self.allocation, base, len).expect("live until dropped"))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region().fmt(f)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.owner.state().blocks.remove(&self.allocation.base);
    }
}
