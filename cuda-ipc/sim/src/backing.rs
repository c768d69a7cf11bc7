//! The bytes behind device memory: a file that other processes can open.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub(crate) fn page() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// # Safety
///
/// `flags` does not include `MAP_FIXED`.
pub(crate) unsafe fn map(len: usize, protection: i32, flags: i32, fd: i32) -> usize {
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let address = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, fd, 0) };
    assert_ne!(address, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    address.expose_provenance()
}

/// What all processes know about an allocation. It has the file's last page.
#[repr(C)]
pub(crate) struct Shared {
    pub(crate) importers: AtomicU32,
    pub(crate) freed: AtomicBool,
}

/// A mapped file: whole pages of data, then the page of [`Shared`].
pub(crate) struct Backing {
    pub(crate) file: File,
    pub(crate) start: usize,
    pub(crate) data_len: usize,
}

impl Backing {
    /// A file of junk. `id` goes into its name, by which an importer recognises it.
    pub(crate) fn new(len: usize, id: usize) -> Self {
        let name = format!("{}\0", Self::name(id));
        // SAFETY: the name ends in a zero byte.
        let fd = unsafe { libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) };
        assert!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len((len.next_multiple_of(page()) + page()) as u64).expect("room for a file");
        let backing = Self::of(file);
        // SAFETY: the data is mapped, and nobody else knows of it.
        unsafe { (backing.start as *mut u8).write_bytes(0xa5, backing.data_len) };
        backing
    }

    /// The file of allocation `id`, if process `pid` still has it as descriptor `fd`.
    pub(crate) fn open(pid: usize, fd: usize, id: usize) -> Option<Self> {
        let path = format!("/proc/{pid}/fd/{fd}");
        let is_it = std::fs::read_link(&path).ok()?.to_str()?.contains(&Self::name(id));
        is_it.then(|| File::options().read(true).write(true).open(path).ok().map(Self::of))?
    }

    fn name(id: usize) -> String {
        format!("simulated-gpu-{id}-memory")
    }

    fn of(file: File) -> Self {
        let len = file.metadata().expect("our own file").len() as usize;
        let both = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the address is not fixed.
        let start = unsafe { map(len, both, libc::MAP_SHARED, file.as_raw_fd()) };
        Self { file, start, data_len: len - page() }
    }

    pub(crate) fn shared(&self) -> &Shared {
        // SAFETY: the last page is mapped, began as zeros, and is only ever used as this.
        unsafe { &*((self.start + self.data_len) as *const Shared) }
    }

    /// Takes over the data of `other`, which is as long.
    pub(crate) fn copy_from(&self, other: &Self) {
        assert_eq!(self.data_len, other.data_len);
        // SAFETY: both are mapped for that length.
        unsafe { ptr::copy(other.start as *const u8, self.start as *mut u8, self.data_len) };
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made.
        unsafe { libc::munmap(self.start as *mut _, self.data_len + page()) };
    }
}
