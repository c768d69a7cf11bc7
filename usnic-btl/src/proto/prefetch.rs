//! Fetching the next piece of a long message into the cache, while the last is packed and summed.
//!
//! Copying a piece from a distant cache otherwise takes a fifth of a sender's time, in which its
//! core does nothing else.

use std::ops::Range;

const LINE: usize = 64;

/// A shorter message is not taken for a piece of something longer.
const SHORTEST: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct Prefetcher {
    /// The address just past the last piece.
    follows: usize,
    /// The addresses that are still to be fetched. Nothing need be mapped there.
    wanted: Range<usize>,
}

impl Prefetcher {
    /// If `piece` went on from where the last one ended, expects as much again behind it.
    #[inline]
    pub(super) fn note(&mut self, piece: &[u8]) {
        if piece.len() >= SHORTEST {
            let (start, end) = (piece.as_ptr().addr(), piece.as_ptr_range().end.addr());
            let len = if start == self.follows { piece.len() } else { 0 };
            (self.follows, self.wanted) = (end, end..end.saturating_add(len));
        }
    }

    /// Starts to fetch about `len` more bytes. Much more at once would stall like the copy itself.
    #[inline]
    pub(super) fn advance(&mut self, len: usize) {
        self.take(len).step_by(LINE).for_each(prefetch);
    }

    #[inline]
    fn take(&mut self, len: usize) -> Range<usize> {
        let start = self.wanted.start;
        self.wanted.start += len.next_multiple_of(LINE).min(self.wanted.len());
        start..self.wanted.start
    }
}

#[inline]
fn prefetch(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_follows_two_adjoining_pieces_is_fetched_and_only_once() {
        let (data, mut prefetcher) = (vec![0; 4 * SHORTEST], Prefetcher::default());
        let pieces: Vec<&[u8]> = data.chunks(SHORTEST).collect();
        for piece in [pieces[0], pieces[0], pieces[2], pieces[0]] {
            prefetcher.note(piece);
            assert!(prefetcher.take(LINE).is_empty());
        }
        prefetcher.note(b"an acknowledgement");
        prefetcher.note(pieces[1]);
        let next = pieces[2].as_ptr().addr();
        assert_eq!(prefetcher.take(1), next..next + LINE);
        assert_eq!(prefetcher.take(2 * SHORTEST), next + LINE..next + SHORTEST);
        assert!(prefetcher.take(LINE).is_empty());
    }
}
