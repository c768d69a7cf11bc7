//! What must hold of whatever is accepted as a key, for a fuzz target to try.

use super::key::IpcKey;
use super::mappings::{SPACE, cache_range};
use crate::negotiation::Offer;

/// Reads `bytes` as a get of `len` bytes at `offset` does, up to the first call of the driver.
/// The answer is whether they are a key at all.
pub fn key(bytes: &[u8], offset: u64, len: usize) -> bool {
    let Ok((offer, rest)) = Offer::parse(bytes) else { return false };
    let Some(key) = IpcKey::parse(rest) else { return false };
    assert_eq!(&*key.behind(&offer), bytes);

    let wide = u128::from;
    let inside = wide(offset) + len as u128 <= wide(key.region.len)
        && wide(key.region.start) + wide(key.region.len) <= wide(key.allocation.len);
    let expected = inside.then(|| (key.region.start + offset) as usize);
    assert_eq!(key.locate(offset, len), expected);

    // No exporter may name the cache's addresses for another.
    let extents = [key.allocation, key.frees.latest].into_iter();
    for (address, len) in extents.filter_map(|extent| cache_range(SPACE, extent)) {
        assert!(address as u64 >= SPACE && address as u128 + len as u128 <= 2 * wide(SPACE));
    }
    true
}
