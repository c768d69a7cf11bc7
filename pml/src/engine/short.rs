//! Short cuts for receiving messages of up to [`INLINE`] bytes, where every instruction shows.
//!
//! Each does what [`receive`](super::receive) would do in one common case, and nothing in any
//! other. They make no calls, and so keep their state in registers.

use std::slice;

use btl::{Peer, copy};
use tracing::{Level, level_enabled};

use super::State;
use super::kept::Kept;
use super::op::Stage;
use super::wire::{self, INLINE, Label, split};
use crate::Pattern;
use crate::buffer::{Buf, Place};
use crate::compose::Inlined;
use crate::matching::{Key, Shape};

impl State {
    /// Takes messages from `peer` for as long as each is for the oldest receive.
    #[inline(never)]
    pub(super) fn take_short_run(&mut self, transport: &mut Inlined, peer: Peer) {
        if level_enabled!(Level::DEBUG) {
            return;
        }
        let (rank, receives) = (self.peers.rank_of(peer), self.posted.in_order());
        let (ops, mut rest, mut arrival) = (self.ops.by_index(), receives, self.arrivals);
        transport.take_while(
            peer,
            #[inline(always)]
            |kind, packet| {
                if let [(pattern, index), later @ ..] = rest
                    && kind == wire::EAGER
                    && let Some((label, data)) = split::<Label>(packet)
                    && data.len() <= INLINE
                    && pattern.accepts(label.from(rank))
                    && let Some(op) = ops.get_mut(*index as usize)
                    && let Place::Host(address) = op.buf.place
                    && data.len() <= op.buf.len
                    && op.extra.is_none()
                {
                    arrival += 1;
                    (op.key, op.len, op.stage) = (label.from(rank), data.len(), Stage::Done);
                    op.arrival = arrival;
                    // SAFETY: the buffer is writable until the receive is over, and long enough.
                    copy(unsafe { slice::from_raw_parts_mut(address, data.len()) }, data);
                    rest = later;
                    return true;
                }
                false
            },
        );
        let taken = receives.len() - rest.len();
        self.posted.skip(taken);
        self.arrivals = arrival;
        self.counters.completions += taken as u64;
    }

    /// Starts and ends a receive if the oldest waiting message is for it, and is short. The
    /// pattern and the buffer come in pieces and the id goes as bits, so that all are in registers.
    ///
    /// # Safety
    ///
    /// The `capacity` bytes at `address` are writable.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn adopt_short(
        &mut self,
        label: u64,
        rank: u32,
        shape: Shape,
        address: *mut u8,
        capacity: usize,
    ) -> Option<u64> {
        let key = Key { context: label as u32, tag: (label >> 32) as u32, rank };
        let (entry, key, Kept::Inline { len, bytes }) =
            self.unexpected.next_for(Pattern { key, shape })?
        else {
            return None;
        };
        let data = bytes.get(..usize::from(*len)).filter(|data| data.len() <= capacity)?;
        let id = self.ops.fill(Buf::host(address, capacity), key, Stage::Done)?;
        let op = &mut self.ops[id];
        (op.len, op.arrival) = (data.len(), self.unexpected.arrival(entry));
        // SAFETY: as the caller promises.
        copy(unsafe { slice::from_raw_parts_mut(address, data.len()) }, data);
        self.counters.completions += 1;
        self.unexpected.unlink(entry);
        // It owns nothing, and dropping it would take a call.
        std::mem::forget(self.unexpected.free(entry));
        Some(id.to_bits())
    }
}
