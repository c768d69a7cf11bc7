//! An io_uring whose table of fixed buffers is filled by a registration cache.

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

use io_uring::{IoUring, squeue};
use regcache::{Access, Registrar};

pub(crate) struct Ring {
    uring: Mutex<IoUring>,
    free_slots: Mutex<Vec<u16>>,
}

impl Ring {
    pub(crate) fn new(slots: u16) -> io::Result<Self> {
        let uring = IoUring::new(1)?;
        uring.submitter().register_buffers_sparse(slots.into())?;
        Ok(Self { uring: Mutex::new(uring), free_slots: Mutex::new((0..slots).collect()) })
    }

    /// Runs one read or write to its end, and returns the number of bytes moved.
    ///
    /// # Safety
    ///
    /// The kernel must be free to read or write the memory that `operation` names.
    pub(crate) unsafe fn run(&self, operation: &squeue::Entry) -> io::Result<usize> {
        let mut uring = self.uring.lock().unwrap();
        // SAFETY: The caller lends the memory until the completion, which is awaited below.
        unsafe { uring.submission().push(operation) }.map_err(io::Error::other)?;
        loop {
            match uring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            if let Some(result) = uring.completion().next().map(|done| done.result()) {
                return usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
            }
        }
    }

    /// Pins `range` in `slot`, in place of what was there.
    fn fill(&self, slot: u16, range: Range<usize>) -> io::Result<()> {
        let iov_base = ptr::with_exposed_provenance_mut(range.start);
        let buffer = libc::iovec { iov_base, iov_len: range.len() };
        let uring = self.uring.lock().unwrap();
        // SAFETY: The kernel only pins the pages. Nothing touches them except through `run`.
        unsafe { uring.submitter().register_buffers_update(slot.into(), &[buffer], None) }
    }
}

impl Registrar for Ring {
    /// The index of a fixed buffer.
    type Registration = u16;
    type Argument = ();
    type Error = io::Error;

    fn register(&self, range: Range<usize>, _: Access, _: &()) -> io::Result<u16> {
        let slot = self.free_slots.lock().unwrap().pop().ok_or(io::ErrorKind::OutOfMemory)?;
        self.fill(slot, range).inspect_err(|_| self.free_slots.lock().unwrap().push(slot))?;
        Ok(slot)
    }

    fn deregister(&self, slot: u16) {
        // If emptying fails, the slot's next use unpins the pages.
        let _ = self.fill(slot, 0..0);
        self.free_slots.lock().unwrap().push(slot);
    }

    /// The table is full, or `RLIMIT_MEMLOCK` is reached.
    fn is_exhausted(&self, error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::OutOfMemory
    }
}
