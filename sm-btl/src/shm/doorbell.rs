//! The doorbell: one shared word in which the writers of parked rings signal their reader.

use std::os::fd::{BorrowedFd, OwnedFd};

use btl::{Peer, Result};

use super::mapping::Mapping;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU64, fence};

/// The index of the word that has a bit for each peer that has sent to a parked ring.
const SIGNALLED: usize = 0;
/// The index of the word that is not zero while the owner may be asleep on its descriptor.
const ASLEEP: usize = 1;
/// The index of the word that has a bit for each peer that has hung up.
const HUNG_UP: usize = 2;

type Words = [AtomicU64; 3];

/// An endpoint's doorbell, which it shares with all its peers.
#[derive(Debug)]
pub(crate) struct Doorbell(Mapping);

impl Doorbell {
    pub(crate) const BITS: usize = u64::BITS as usize;

    /// The bit that `peer` sets. Peers share bits, and their rings' parked flags tell which of them
    /// signalled.
    pub(crate) fn bit(peer: Peer) -> usize {
        peer.0 as usize % Self::BITS
    }

    pub(crate) fn create() -> Result<(Self, OwnedFd)> {
        Mapping::create(size_of::<Words>()).map(|(mapping, fd)| (Self(mapping), fd))
    }

    pub(crate) fn adopt(fd: BorrowedFd<'_>) -> Result<Self> {
        Mapping::adopt(fd, size_of::<Words>()).map(Self)
    }

    #[inline]
    fn words(&self) -> &Words {
        self.0.words()
    }

    /// Sets the bit of `me`. The owner may still need waking.
    pub(crate) fn signal(&self, me: Peer) {
        // Pairs with the swap in `take_signals`.
        self.words()[SIGNALLED].fetch_or(1 << Self::bit(me), Release);
    }

    /// Says that `me` has hung up. The owner may still need waking.
    pub(crate) fn note_hang_up(&self, me: Peer) {
        // Pairs with the swap in `take_hang_ups`.
        self.words()[HUNG_UP].fetch_or(1 << Self::bit(me), Release);
    }

    pub(crate) fn has_hang_ups(&self) -> bool {
        self.words()[HUNG_UP].load(Relaxed) != 0
    }

    /// The bits of the peers that have hung up since the last call.
    pub(crate) fn take_hang_ups(&self) -> u64 {
        self.words()[HUNG_UP].swap(0, Acquire)
    }

    /// Whether the owner may miss what the caller has just stored, unless it is woken.
    pub(crate) fn is_asleep(&self) -> bool {
        // Pairs with the fence in `fall_asleep`.
        fence(SeqCst);
        self.words()[ASLEEP].load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn is_signalled(&self) -> bool {
        self.words()[SIGNALLED].load(Relaxed) != 0
    }

    /// The bits that have been set since the last call.
    pub(crate) fn take_signals(&self) -> u64 {
        self.words()[SIGNALLED].swap(0, Acquire)
    }

    /// Asks peers to wake us for anything that the caller's checks after this call do not see.
    pub(crate) fn fall_asleep(&self) {
        self.words()[ASLEEP].store(1, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn wake_up(&self) {
        self.words()[ASLEEP].store(0, Relaxed);
    }
}
