//! Copying a few bytes without a call.

/// As `to.copy_from_slice(from)`, but with no call to `memcpy` for up to 64 bytes.
///
/// # Panics
///
/// If the lengths differ.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    match from.len() {
        8..=16 => both_ends::<8>(to, from),
        65.. => to.copy_from_slice(from),
        33.. => both_ends::<32>(to, from),
        17.. => both_ends::<16>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        1 => to[0] = from[0],
        0 => {}
    }
}

/// Covers `N` to `2 * N` bytes with two moves that may overlap.
#[inline(always)]
fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let tail = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[tail..][..N].copy_from_slice(&from[tail..][..N]);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_length_is_copied_whole() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..=from.len() {
            let mut to = vec![0; len];
            super::copy(&mut to, &from[..len]);
            assert_eq!(to, from[..len]);
        }
    }
}
