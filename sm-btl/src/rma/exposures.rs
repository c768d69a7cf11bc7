//! The regions that peers may access, and the keys that name them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use btl::{Access, Exposure, Peer, Region};
use bytemuck::{Pod, Zeroable};

use super::DeclineReason;

/// The remote key of an exposed region. It is trusted only if it matches the owner's copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ExposureKey {
    /// The slot's index in the low half, and its generation in the high half.
    pub(super) exposure: u64,
    pub(super) address: u64,
    pub(super) len: u64,
    /// The address of the owner's copy of this key, which the owner wipes on withdrawal.
    pub(super) owner_copy: u64,
    /// The value of the owner's cookie, so that no other process can hold an equal key.
    pub(super) owner: u64,
    peer: u32,
    writable: u32,
}

type OwnerCopy = [AtomicU64; size_of::<ExposureKey>() / 8];

impl ExposureKey {
    /// Whether this lets `peer` access `len` bytes at `offset`.
    pub(super) fn covers(&self, peer: Peer, access: Access, offset: u64, len: u64) -> bool {
        self.peer() == peer
            && self.access() == access
            && offset.checked_add(len).is_some_and(|end| end <= self.len)
            && self.address.checked_add(self.len).is_some()
    }

    pub(super) fn peer(&self) -> Peer {
        Peer(self.peer)
    }

    pub(super) fn access(&self) -> Access {
        if self.writable == 0 { Access::Get } else { Access::Put }
    }

    /// The id under which a put to this region enters the write gate.
    pub(super) fn writer_id(&self) -> u64 {
        slot(self.exposure) as u64 + HELPER_ID + 1
    }
}

/// The id under which a helper enters the write gate.
pub(super) const HELPER_ID: u64 = 1;

fn slot(exposure: u64) -> usize {
    exposure as u32 as usize
}

#[derive(Debug)]
struct Slot {
    key: ExposureKey,
    state: State,
    /// The connection for which the region was exposed is over.
    is_orphan: bool,
    /// The copy that peers check their keys against. It is boxed, because they read it by its
    /// address.
    owner_copy: Box<OwnerCopy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Exposed,
    Revoked,
    Free,
}

impl Slot {
    fn write_owner_copy(&self, key: ExposureKey) {
        for (word, value) in self.owner_copy.iter().zip(bytemuck::cast::<_, [u64; 6]>(key)) {
            word.store(value, Relaxed);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.write_owner_copy(ExposureKey::zeroed());
        // Other processes can still read this memory, so the stores are not dead.
        std::hint::black_box(&self.owner_copy);
    }
}

#[derive(Debug, Default)]
pub(super) struct Exposures {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// How many are revoked but not yet removed.
    revoked: usize,
}

impl Exposures {
    pub(super) fn insert(
        &mut self,
        owner: u64,
        peer: Peer,
        region: Region<'_>,
        access: Access,
    ) -> Result<ExposureKey, DeclineReason> {
        if self.free.is_empty() {
            self.slots.try_reserve(1)?;
            self.free.try_reserve(self.slots.len() + 1)?;
        }
        let index = self.free.pop().unwrap_or_else(|| {
            // A helper identifies a source by its `exposure` alone. Generations start at random, so
            // that another owner's key does not name one of our regions.
            let key = ExposureKey { exposure: owner, ..ExposureKey::zeroed() };
            self.slots.push(Slot {
                key,
                state: State::Free,
                is_orphan: false,
                owner_copy: Box::default(),
            });
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let generation = (slot.key.exposure >> 32) + 1;
        (slot.state, slot.is_orphan) = (State::Exposed, false);
        slot.key = ExposureKey {
            exposure: generation << 32 | u64::from(index),
            address: region.address.expose_provenance() as u64,
            len: region.len as u64,
            owner_copy: slot.owner_copy.as_ptr().expose_provenance() as u64,
            owner,
            peer: peer.0,
            writable: (access == Access::Put).into(),
        };
        slot.write_owner_copy(slot.key);
        Ok(slot.key)
    }

    /// The address of `len` bytes at `offset` in a region that `peer` may get.
    pub(super) fn source(
        &self,
        peer: Peer,
        exposure: u64,
        offset: u64,
        len: u64,
    ) -> Result<u64, DeclineReason> {
        let Slot { key, state, is_orphan, .. } =
            self.slots.get(slot(exposure)).ok_or(DeclineReason::Key)?;
        let live = *state == State::Exposed && !is_orphan && key.exposure == exposure;
        let valid = live && key.covers(peer, Access::Get, offset, len);
        valid.then(|| key.address + offset).ok_or(DeclineReason::Key)
    }

    /// Fails every access that starts from now on, and every read that has yet to end.
    pub(super) fn revoke(&mut self, Exposure(exposure): Exposure) -> Option<ExposureKey> {
        let slot = self.slots.get_mut(slot(exposure))?;
        if slot.key.exposure != exposure || slot.state == State::Free {
            return None;
        }
        self.revoked += usize::from(slot.state == State::Exposed);
        slot.state = State::Revoked;
        slot.write_owner_copy(ExposureKey::zeroed());
        // A reader that sees the region reused must also see our copy of the key wiped.
        std::sync::atomic::fence(Release);
        Some(slot.key)
    }

    /// Voids the keys of `peer`, as `revoke` does. Their slots stay taken until they are withdrawn.
    pub(super) fn orphan(&mut self, peer: Peer) {
        for slot in self.slots.iter_mut().filter(|slot| slot.key.peer() == peer) {
            slot.is_orphan = true;
            slot.write_owner_copy(ExposureKey::zeroed());
        }
        // As in `revoke`. The user may drop the endpoint and reuse the regions without withdrawing.
        std::sync::atomic::fence(Release);
    }

    pub(super) fn is_orphan(&self, key: &ExposureKey) -> bool {
        self.slots[slot(key.exposure)].is_orphan
    }

    /// Frees the slot of a revoked key.
    pub(super) fn remove(&mut self, key: &ExposureKey) {
        self.slots[slot(key.exposure)].state = State::Free;
        self.free.push(key.exposure as u32);
        self.revoked -= 1;
    }

    pub(super) fn any_revoked(&self) -> bool {
        self.revoked > 0
    }
}
