//! The system calls of the monitor that have no safe wrapper.

use std::ffi::c_void;
use std::os::fd::{AsFd, OwnedFd};
use std::{mem, ptr};

use linux_raw_sys::general::{
    UFFD_API, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, procmap_query, uffdio_api,
    uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::io::Result;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{self, Advice, MapFlags, ProtFlags, UserfaultfdFlags};

use crate::span::Span;

/// A non-blocking userfaultfd.
pub(super) fn userfaultfd() -> Result<OwnedFd> {
    // Doing without faults taken inside the kernel is what lets an unprivileged process have one.
    let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
    // SAFETY: No function here uses the descriptor to fill, move or protect a page.
    unsafe { mm::userfaultfd(flags) }
}

pub(super) fn enable_features(uffd: impl AsFd, features: u32) -> Result<()> {
    let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: The request takes this structure, and changes no other memory.
    unsafe { ioctl(uffd, Updater::<{ UFFDIO_API as Opcode }, _>::new(&mut api)) }
}

/// Registers `span` for write-protection faults, which does not protect it.
pub(super) fn register(uffd: impl AsFd, span: Span) -> Result<()> {
    let range = uffdio_range { start: span.start as u64, len: span.len() as u64 };
    let mut request = uffdio_register { range, mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
    // SAFETY: The request takes this structure, and changes the contents of no other memory.
    unsafe { ioctl(uffd, Updater::<{ UFFDIO_REGISTER as Opcode }, _>::new(&mut request)) }
}

/// Asks to lift the write protection of an empty range.
#[inline]
pub(super) fn unprotect_nothing(uffd: impl AsFd) -> Result<()> {
    let mut request = uffdio_writeprotect { range: uffdio_range { start: 0, len: 0 }, mode: 0 };
    // SAFETY: The request takes this structure, which names no memory.
    unsafe { ioctl(uffd, Updater::<{ UFFDIO_WRITEPROTECT as Opcode }, _>::new(&mut request)) }
}

/// Asks `/proc/self/maps`, open as `maps`, about the mapping that holds `address`.
pub(super) fn query_mapping(maps: impl AsFd, address: usize) -> Result<procmap_query> {
    const PROCMAP_QUERY: Opcode = opcode::read_write::<procmap_query>(b'f', 17);
    // SAFETY: The structure holds only integers. The request takes it, and with the sizes of its
    // buffers zero writes nowhere else.
    unsafe {
        let size = size_of::<procmap_query>() as u64;
        let mut query = procmap_query { size, query_addr: address as u64, ..mem::zeroed() };
        ioctl(maps, Updater::<PROCMAP_QUERY, _>::new(&mut query)).map(|()| query)
    }
}

/// A page that nothing else refers to, unmapped when dropped.
pub(super) struct Page(Span);

impl Page {
    pub(super) fn map() -> Result<Self> {
        let len = rustix::param::page_size();
        // SAFETY: The kernel chooses an unused address.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE)
        }?;
        // Under `mlockall` the page starts locked, and could not be discarded.
        // SAFETY: The page is ours.
        let _ = unsafe { mm::munlock(start, len) };
        Ok(Self(Span::saturating(start.expose_provenance(), len)))
    }

    pub(super) fn span(&self) -> Span {
        self.0
    }

    /// A failure shows as a missing event.
    pub(super) fn discard(&self) {
        // SAFETY: The page is ours.
        let _ = unsafe { mm::madvise(self.start(), self.0.len(), Advice::LinuxDontNeed) };
    }

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0.start)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: The page is ours, and is not used again.
        let _ = unsafe { mm::munmap(self.start(), self.0.len()) };
    }
}
