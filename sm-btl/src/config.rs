//! Settings, and the sizes that follow from them.

use btl::{Error, ErrorKind, Limits, Result};

use crate::ring;
use crate::shm::segment::Segment;
use crate::stores::{StorePolicy, Stores};

/// How many peers get a ring of the full size. Few programs stream to more at once, and an
/// all-to-all would otherwise take that size times the square of the ranks.
const FULL_RINGS: u64 = 8;

/// Shorter pieces copy more slowly, and longer ones leave the receiver's core idle for longer.
const FRAGMENT: usize = 16 << 10;

/// From about here, a get's handshake is small beside its copy.
const EAGER: usize = 256 << 10;

/// On a mesh the ring is slower, and longer messages are got directly. With buffers that the programs
/// use, that takes from a third more to a quarter less time than the ring, and with others half.
pub(crate) const EAGER_ON_A_MESH: usize = 128 << 10;

/// The settings of an [`SmBtl`](crate::SmBtl). Peers need not agree on them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The bytes in the ring to each of the first eight peers; later peers get a quarter as many.
    /// From 8 KiB to 64 MiB, rounded up to a power of two. The default is 256 KiB.
    pub ring_size: usize,
    /// Whether [`Rma`](btl::Rma) may copy straight between processes. On by default.
    pub cross_memory: bool,
    /// Under Yama, the process whose descendants may access this one's memory, usually the
    /// launcher. This is a property of the whole process, and `None` leaves it as it is.
    pub ptracer: Option<u32>,
    /// How the rings' cache lines are written.
    pub stores: Stores,
}

impl Default for Config {
    fn default() -> Self {
        Self { ring_size: 256 << 10, cross_memory: true, ptracer: None, stores: Stores::Auto }
    }
}

impl Config {
    pub(crate) fn check(&self) -> Result<()> {
        if Segment::CAPACITIES.contains(&self.ring_size) {
            return Ok(());
        }
        let message = format!("a ring of {} bytes is not between 8 KiB and 64 MiB", self.ring_size);
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// The capacity of the ring that follows `made` others.
    pub(crate) fn capacity(&self, made: u64) -> usize {
        let full = self.ring_size.next_power_of_two();
        if made < FULL_RINGS { full } else { (full / 4).max(*Segment::CAPACITIES.start()) }
    }
}

/// What a ring of `capacity` bytes carries, and how it is best used.
pub(crate) fn limits(capacity: usize, policy: StorePolicy, cross_memory: bool) -> Limits {
    let mut limits = Limits::new(ring::longest(capacity));
    limits.fragment = FRAGMENT.min(capacity / 8);
    // With more to come the receiver is never idle, and each piece costs a fence when streamed.
    limits.bulk_fragment = (2 * FRAGMENT).min(capacity / 8);
    // A longer message would hold up those behind it for more than a lap.
    limits.eager = EAGER.min(capacity);
    // A busy sender has no time to reserve lines, and without that the ring is slow on a mesh.
    if policy.reserves && cross_memory {
        limits.bulk_eager = FRAGMENT;
        limits.eager = EAGER_ON_A_MESH.min(capacity);
    }
    limits
}
