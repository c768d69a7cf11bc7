//! Why a pool could not be made, or could not give an item.

/// Why a pool could not be made, or could not give an item. The pool stays usable.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pool is at its cap and every item is in use.
    #[error("all {max} items of the pool are in use; return some or raise its cap")]
    #[non_exhaustive]
    Exhausted {
        /// The cap.
        max: usize,
    },
    /// The allocator refused a slab, or the slab's size does not fit in an address.
    #[error("cannot allocate a slab of {items} items of {buffer_len} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The number of items that the slab was to hold.
        items: usize,
        /// The length of each buffer.
        buffer_len: usize,
    },
    /// The hook refused a new slab, which has been freed again.
    #[error("cannot prepare a new slab: {0}")]
    Hook(Box<dyn std::error::Error + Send + Sync>),
    /// No size class is large enough.
    #[error("{len} bytes do not fit the largest size class, of {largest} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The length asked for.
        len: usize,
        /// The buffer length of the largest class.
        largest: usize,
    },
    /// The configuration makes no sense.
    #[error("invalid pool configuration: {0}")]
    InvalidConfig(&'static str),
}
