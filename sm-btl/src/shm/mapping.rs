//! Shared memory that has no name and cannot raise SIGBUS.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use btl::{Error, ErrorKind, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::sync::AtomicU64;

/// A whole memfd, mapped for reading and writing at a page boundary.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `len` zeroed bytes, and the descriptor by which a peer maps them.
    pub(crate) fn create(len: usize) -> Result<(Self, OwnedFd)> {
        // Allocating beyond this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            let message = format!("{len} bytes of shared memory need a higher `ulimit -f`");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let failed = |error| Error::os(format_args!("making {len} bytes of shared memory"), error);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create("tagwire-sm", flags).map_err(failed)?;
        // With every page allocated now, a shortage is an error here and never a fault later.
        retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), 0, len as u64))
            .map_err(failed)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(failed)?;
        Ok((Self::map(fd.as_fd(), len)?, fd))
    }

    /// Maps a peer's memory, which must be sealed at `len` bytes.
    pub(crate) fn adopt(fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if sealed && fs::fstat(fd).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(len)) {
            return Self::map(fd, len);
        }
        Err(Error::new(ErrorKind::Protocol, "its shared memory is unsealed or of the wrong size"))
    }

    fn map(fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, fd, 0) }
            .map_err(|error| Error::os(format_args!("mapping {len} shared bytes"), error))?;
        Ok(Self { base: NonNull::new(base.cast()).expect("mmap never picks address 0"), len })
    }

    #[inline]
    pub(crate) fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// The first `N` words, which must fit in 4 KiB.
    #[inline]
    pub(crate) fn words<const N: usize>(&self) -> &[AtomicU64; N] {
        const { assert!(size_of::<[AtomicU64; N]>() <= 4096) };
        // SAFETY: a mapping is at least one whole page, which stays mapped while it is borrowed. Any
        // content is valid for atomics, and other processes may change it.
        unsafe { self.base.cast().as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and whatever points into it borrows us.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
