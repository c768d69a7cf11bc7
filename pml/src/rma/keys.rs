//! Remote keys as they travel in an RTS or a CTS.

use btl::{Limits, Note, Peer};
use bytemuck::{Pod, Zeroable, bytes_of};

use crate::bytes::split;
use crate::rails::Family;

/// The header of an RTS or a CTS.
const LONGEST_HEADER: usize = 32;

/// A list stops growing here, so that a header, a refusal's note and one more key fit any transport.
pub(super) const FULL: usize =
    Limits::MIN_MESSAGE - LONGEST_HEADER - size_of::<KeyHeader>() - 2 * Note::CAPACITY;

/// Stands before a provider's key, and names the link on which the key works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct KeyHeader {
    pub(super) family: Family,
    pub(super) owner: u32,
    pub(super) user: u32,
    len: u32,
}

pub(super) fn write(list: &mut Vec<u8>, family: Family, owner: Peer, user: Peer, key: &[u8]) {
    let header = KeyHeader { family, owner: owner.0, user: user.0, len: key.len() as u32 };
    list.extend_from_slice(bytes_of(&header));
    list.extend_from_slice(key);
}

/// The keys in `list`, up to the first that is cut short.
pub(super) fn read(mut list: &[u8]) -> impl Iterator<Item = (KeyHeader, &[u8])> {
    std::iter::from_fn(move || {
        let (header, rest) = split::<KeyHeader>(list)?;
        let key;
        (key, list) = rest.split_at_checked(header.len as usize)?;
        Some((header, key))
    })
}
