//! The limit on pinned memory.

use std::{fmt, io};

use btl::{Error, ErrorKind};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// How many bytes this process may pin (`ulimit -l`), or `None` if there is no limit for it.
pub(crate) fn memlock_limit() -> Option<usize> {
    let exempt =
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)?.try_into().ok()
}

/// Whether `error` is how the kernel says that nothing more can be pinned.
pub(crate) fn is_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN))
}

/// A failure of something that pins memory. It names the limit if that may be the cause.
pub(crate) fn pinning_error(doing: impl fmt::Display, error: io::Error) -> Error {
    match memlock_limit() {
        Some(limit) if is_exhausted(&error) => {
            let advice = format!("the memlock limit is {} KiB; raise `ulimit -l`", limit >> 10);
            Error::new(ErrorKind::Exhausted, format!("{doing}: {error}; {advice}"))
        }
        _ => Error::os(doing, error),
    }
}
