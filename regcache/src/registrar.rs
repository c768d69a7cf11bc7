//! What the cache registers memory with.

use std::ops::Range;

bitflags::bitflags! {
    /// What a device may do to registered memory, besides reading it locally.
    ///
    /// A registration serves any look-up that asks for a subset of its rights. The cache gives the
    /// bits no other meaning, so a registrar may define bits 16 to 31 with
    /// [`Access::from_bits_retain`]. The lower ones are kept for this crate.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The local device may write.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may read.
        const REMOTE_READ = 1 << 2;
        /// A peer may run atomic operations.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// Makes and releases registrations: verbs memory regions, io_uring buffers, CUDA mappings.
///
/// Both methods may allocate, unmap memory and call
/// [`Cache::invalidate`](crate::Cache::invalidate). They must not look anything up in their own
/// cache.
pub trait Registrar {
    /// One registration. A [`Guard`](crate::Guard) dereferences to it.
    type Registration;

    /// What [`Cache::get_with`](crate::Cache::get_with) passes on to [`register`](Self::register),
    /// such as an IPC handle. Most registrars take `()`.
    type Argument: ?Sized;

    /// Why registering failed.
    type Error;

    /// Registers the addresses in `range`, which is never empty.
    ///
    /// The cache does not check that `range` is mapped, nor whose it is.
    fn register(
        &self,
        range: Range<usize>,
        access: Access,
        argument: &Self::Argument,
    ) -> Result<Self::Registration, Self::Error>;

    /// Releases a registration, on the thread that let go of it last. Its memory may be gone.
    ///
    /// A forked child neither releases nor drops the registrations it inherited: they still belong
    /// to the parent.
    fn deregister(&self, registration: Self::Registration) {
        drop(registration);
    }

    /// Whether releasing other registrations could cure `error`. If so, the cache evicts and
    /// retries.
    fn is_exhausted(&self, error: &Self::Error) -> bool;
}
