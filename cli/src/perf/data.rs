//! The workloads' buffers, and the data that proves a message arrived whole.
//!
//! `xtask/src/bench/data.h` is the same in C.

use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::row::FACE_BLOCK;

pub(super) const LINE: usize = 64;
const ALIGN: usize = 4096;
pub(super) const WRONG: &str = "received wrong data";

/// Word number `index` of the data made from `seed`.
fn pattern(seed: u64, index: usize) -> [u8; 8] {
    let word = ((seed << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (word ^ word >> 32 ^ word >> 56).to_le_bytes()
}

pub(super) fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, word)| *word = pattern(seed, index));
    rest.copy_from_slice(&pattern(seed, words.len())[..rest.len()]);
}

/// Fails unless `bytes` are what [`fill`] makes from `seed`.
pub(super) fn verify(bytes: &[u8], seed: u64) -> Result<()> {
    let (words, rest) = bytes.as_chunks();
    ensure!(words.iter().enumerate().all(|(index, word)| *word == pattern(seed, index)), WRONG);
    ensure!(pattern(seed, words.len()).starts_with(rest), WRONG);
    Ok(())
}

/// Reads every cache line, and fails unless each starts with `stamp`.
#[inline]
pub(super) fn verify_lines(bytes: &[u8], stamp: u8) -> Result<()> {
    ensure!(bytes.iter().step_by(LINE).fold(0, |wrong, byte| wrong | (byte ^ stamp)) == 0, WRONG);
    Ok(())
}

/// Writes the blocks of a face, and leaves the gaps between them alone.
#[inline]
pub(super) fn stamp_face(bytes: &mut [u8], stamp: u8) {
    bytes.as_chunks_mut::<LINE>().0.iter_mut().for_each(|line| line[..FACE_BLOCK].fill(stamp));
}

/// Heap memory that only grows, so that samples after the first take no page faults.
#[derive(Default)]
pub(super) struct Buffer(Vec<u8>);

impl Buffer {
    pub(super) fn reserve(&mut self, len: usize) -> Result<&mut [u8]> {
        if self.0.len() < len + ALIGN {
            self.0 = Vec::new();
            self.0.try_reserve_exact(len + ALIGN)?;
            self.0.resize(len + ALIGN, 0);
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() % ALIGN;
        Ok(&mut self.0[padding..][..len])
    }
}

/// Pages straight from the kernel, which no allocator can have used before.
pub(super) struct Mapping {
    start: *mut u8,
    len: usize,
}

impl Mapping {
    pub(super) fn new(len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        Ok(Self { start: start.context("cannot map a buffer")?.cast(), len })
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, and the kernel has zeroed it.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_or_another_seed_fails_verification() {
        for len in [1, 8, 21] {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 4);
            verify(&bytes, 4).unwrap();
            assert!(verify(&bytes, 8).is_err() && verify(&bytes, 4 + 256).is_err());
            for at in 0..len {
                bytes[at] ^= 1;
                assert!(verify(&bytes, 4).is_err());
                bytes[at] ^= 1;
            }
        }
    }

    #[test]
    fn a_stale_last_line_fails_verification() {
        let mut bytes = [7; 2 * LINE + 1];
        verify_lines(&bytes, 7).unwrap();
        bytes[2 * LINE] = 6;
        assert!(verify_lines(&bytes, 7).is_err());
    }
}
