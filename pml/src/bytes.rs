//! Reading headers out of bytes that a peer has sent.

use bytemuck::Pod;

/// A copy of the header at the start of `bytes`, and what follows it.
#[inline]
pub(crate) fn split<H: Pod>(bytes: &[u8]) -> Option<(H, &[u8])> {
    let (header, rest) = bytes.split_at_checked(size_of::<H>())?;
    Some((bytemuck::pod_read_unaligned(header), rest))
}
