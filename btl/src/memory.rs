//! Memory that the host cannot touch.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;

use crate::{Error, ErrorKind, Inspect, Result};

/// A range of addresses, and the kind of memory behind it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Region<'a> {
    /// The first byte.
    pub address: *mut u8,
    /// The number of bytes.
    pub len: usize,
    /// `None` for ordinary memory. Otherwise the host must never dereference `address`.
    pub memory: Option<&'a Arc<dyn Memory>>,
}

impl<'a> Region<'a> {
    /// A range of ordinary memory.
    #[inline]
    pub const fn host(address: *mut u8, len: usize) -> Self {
        Self { address, len, memory: None }
    }

    /// A range of `memory`.
    #[inline]
    pub const fn foreign(address: *mut u8, len: usize, memory: &'a Arc<dyn Memory>) -> Self {
        Self { address, len, memory: Some(memory) }
    }

    /// The `len` bytes at `offset`, if they lie inside this region.
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        let address = self.address.wrapping_add(offset);
        (offset.checked_add(len)? <= self.len).then_some(Self { address, len, ..self })
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = self.memory.map_or("host", |memory| memory.family());
        write!(f, "{} bytes of {memory} memory at {:p}", self.len, self.address)
    }
}

/// A kind of memory, such as a GPU's, that only its driver can read and write.
///
/// A messaging layer stages data through it, and hands it to transports inside a [`Region`], so
/// that a network card can register the memory without knowing the driver.
///
/// # Safety
///
/// Neither `classify` nor `is_absent` hides an address of this memory, since callers dereference
/// any other. A copy touches only the range that it was given, and only until its [`Staged`] is
/// ready or dropped; the staged bytes are as many as that range holds. An [`Allocation::id`] is
/// never used for a second allocation.
pub unsafe trait Memory: Inspect + Send + Sync {
    /// The allocation that holds `address`, or `None` for ordinary memory. This is asked about
    /// every untyped buffer, so it is cheap and never initialises a driver.
    fn classify(&self, address: *const u8) -> Option<Allocation>;

    /// Whether this process has none of this memory and never will, as on a machine with neither
    /// device nor driver. A [`Classifier`](crate::Classifier) then stops asking.
    fn is_absent(&self) -> bool {
        false
    }

    /// The most bytes that one `read` or `write` takes, and the best size for a pipeline's steps.
    /// It is at least 1, and never changes.
    fn piece(&self) -> usize;

    /// Starts copying `len` bytes at `from` into a staging buffer on the host.
    ///
    /// # Safety
    ///
    /// The range is this memory's, and stays allocated and unchanged until the copy is ready or
    /// dropped.
    unsafe fn read(&self, from: *const u8, len: usize) -> Result<Box<dyn Staged>>;

    /// Copies `data` to a staging buffer, and starts copying that to `to`.
    ///
    /// # Safety
    ///
    /// The range is this memory's, and stays allocated and otherwise unused until the copy is
    /// ready or dropped.
    unsafe fn write(&self, to: *mut u8, data: &[u8]) -> Result<Box<dyn Staged>>;

    /// Readies `allocation` for direct access by another device. The answer is a dma-buf that
    /// covers it, or `None` if the device should try registering the plain addresses.
    fn export(&self, _allocation: &Allocation) -> Result<Option<DmaBuf>> {
        Err(Error::new(ErrorKind::Unsupported, "no other device can access this memory"))
    }

    /// Makes what another device has written to `allocation` visible to the memory's owner.
    fn flush(&self, _allocation: &Allocation) -> Result<()> {
        Ok(())
    }
}

/// A copy under way, and its staging buffer. Dropping it waits until the copy has ended.
pub trait Staged: Send {
    /// The staged bytes, once the copy has finished. Asking again gives the same answer.
    fn poll(&mut self) -> Poll<Result<&[u8]>>;
}

/// One allocation of a [`Memory`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The address of its first byte.
    pub base: usize,
    /// Its length in bytes.
    pub len: usize,
    /// Tells it from every other allocation that has had, or will have, the same addresses.
    pub id: u64,
}

impl Allocation {
    /// The `len` bytes at `base`, known by `id`.
    pub const fn new(base: usize, len: usize, id: u64) -> Self {
        Self { base, len, id }
    }
}

/// Device memory as a descriptor that another driver can import.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The dma-buf.
    pub fd: OwnedFd,
    /// The address that its offset 0 stands for; a multiple of the host's page size.
    pub base: usize,
    /// Its length; a multiple of the host's page size.
    pub len: usize,
}

impl DmaBuf {
    /// The dma-buf `fd`, which stands for the `len` bytes at `base`.
    pub const fn new(fd: OwnedFd, base: usize, len: usize) -> Self {
        Self { fd, base, len }
    }
}
