//! Fast paths for receiving messages of up to [`INLINE`] bytes, where every instruction shows.
//!
//! Each does what the general path would do in one common case, and nothing in any other. They make
//! no calls, and so keep their state in registers.

use btl::Peer;
use tracing::{Level, level_enabled};

use super::Receiver;
use super::unexpected::Content;
use crate::Pattern;
use crate::buffer::Buf;
use crate::bytes::split;
use crate::compose::Inlined;
use crate::protocol::wire::{self, INLINE, MatchHeader};
use crate::protocol::{Core, Stage};
use crate::requests::{Id, Role};

impl Receiver {
    /// Posts a receive, or gives it a few words that wait, if that is all there is to do.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub(crate) unsafe fn try_post(
        &mut self,
        core: &mut Core,
        pattern: Pattern,
        buf: Buf,
        role: Role,
    ) -> Option<Id> {
        let buf = core.rma.on_host(buf)?;
        if !core.peers.is_watched(pattern.source()) || level_enabled!(Level::DEBUG) {
            return None;
        }
        // SAFETY: as the caller promises.
        unsafe {
            if self.unexpected.is_empty() {
                return self.try_append(core, pattern, buf, role);
            }
            // A copy, since passing the original by address would keep it in memory above too.
            let (pattern, buf) = std::hint::black_box((pattern, buf));
            self.try_take_inline(core, &pattern, &buf, role).map(Id::from_bits)
        }
    }

    /// Starts and ends a receive if the oldest unexpected message is for it, and is short. The id
    /// goes as bits, so that it is in a register.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post), and `buf` is in host memory.
    #[cold]
    #[inline(never)]
    unsafe fn try_take_inline(
        &mut self,
        core: &mut Core,
        pattern: &Pattern,
        buf: &Buf,
        role: Role,
    ) -> Option<u64> {
        let (entry, envelope, Content::Inline { len, bytes }) =
            self.unexpected.next_for(pattern.0)?
        else {
            return None;
        };
        let data = bytes.get(..usize::from(*len)).filter(|data| data.len() <= buf.len)?;
        // SAFETY: as the caller promises.
        let id = unsafe { core.requests.try_insert(*buf, envelope, role, Stage::Filling) }?;
        let arrival = self.unexpected.arrival(entry);
        let completed = core.requests.complete_with(id.index(), envelope, arrival, data);
        debug_assert!(completed);
        self.unexpected.remove_inline(entry);
        Some(id.to_bits())
    }

    /// Takes messages from `peer` for as long as each is for the oldest receive.
    #[inline(always)]
    pub(crate) fn take_short_run(&mut self, core: &mut Core, transport: &mut Inlined, peer: Peer) {
        if !self.posted.in_order().is_empty() && !level_enabled!(Level::DEBUG) {
            self.match_in_order(core, transport, peer);
        }
    }

    #[inline(never)]
    fn match_in_order(&mut self, core: &mut Core, transport: &mut Inlined, peer: Peer) {
        let (rank, receives) = (core.peers.rank_of(peer), self.posted.in_order());
        let (requests, mut rest, mut arrival) = (&mut core.requests, receives, self.arrivals);
        transport.take_while(
            peer,
            #[inline(always)]
            |kind, packet| {
                if let [(pattern, index), later @ ..] = rest
                    && kind == wire::EAGER
                    && let Some((header, data)) = split::<MatchHeader>(packet)
                    && data.len() <= INLINE
                    && pattern.accepts(header.from(rank))
                    && requests.complete_with(*index, header.from(rank), arrival + 1, data)
                {
                    (rest, arrival) = (later, arrival + 1);
                    return true;
                }
                false
            },
        );
        self.posted.skip(receives.len() - rest.len());
        self.arrivals = arrival;
    }
}
