//! Passing a hello on, and keeping the memory that came with it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use fuzz::{Edit, edited};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// What happens to a hello on its way.
#[derive(Debug, Default, arbitrary::Arbitrary)]
pub struct Tampering {
    edits: Vec<Edit>,
    /// Which of its descriptors go with it, in their place.
    descriptors: Option<Vec<u8>>,
}

/// Passes on the hello at `from`, if there is one.
pub fn relay(from: &OwnedFd, to: &OwnedFd, tampering: &Tampering) -> Vec<Shared> {
    const MOST: usize = 4;
    let (mut hello, mut space) =
        ([0; 256], [MaybeUninit::new(0); rustix::cmsg_space!(ScmRights(MOST))]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let got =
        net::recvmsg(from, &mut [IoSliceMut::new(&mut hello)], &mut rights, RecvFlags::DONTWAIT);
    let (Ok(got), Some(RecvAncillaryMessage::ScmRights(fds))) = (got, rights.drain().next()) else {
        return Vec::new();
    };
    let fds: Vec<OwnedFd> = fds.collect();

    let passed: Vec<_> = match &tampering.descriptors {
        Some(picks) => {
            picks.iter().take(MOST).map(|&at| fds[usize::from(at) % fds.len()].as_fd()).collect()
        }
        None => fds.iter().map(AsFd::as_fd).collect(),
    };
    let mut space = [MaybeUninit::new(0); rustix::cmsg_space!(ScmRights(MOST))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    assert!(rights.push(SendAncillaryMessage::ScmRights(&passed)));
    let hello = edited(&hello[..got.bytes], &tampering.edits);
    // The other end may have hung up.
    let _ = net::sendmsg(to, &[IoSlice::new(&hello)], &mut rights, SendFlags::NOSIGNAL);
    fds.iter().map(Shared::map).collect()
}

/// Our own view of memory that the two endpoints share.
pub struct Shared {
    words: *mut [u64],
    /// What it held at the last look.
    before: Vec<u64>,
    /// The first word of each cache line that has been seen to change, the latest last.
    changed: Vec<usize>,
}

impl Shared {
    fn map(fd: &OwnedFd) -> Self {
        let len = rustix::fs::fstat(fd).unwrap().st_size as usize / size_of::<u64>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mm::mmap(ptr::null_mut(), 8 * len, access, MapFlags::SHARED, fd, 0) };
        let words = ptr::slice_from_raw_parts_mut(base.unwrap().cast(), len);
        Self { words, before: vec![0; len], changed: Vec::new() }
    }

    /// Edits the cache line that changed `age` changes ago, or else any. Headers and
    /// cursors are thus hit often, wherever they are.
    pub fn scribble(&mut self, age: Result<u8, u16>, edit: &Edit) {
        const LINE: usize = 8;
        // SAFETY: the mapping is ours, and both endpoints are on this thread and between calls.
        let words = unsafe { &mut *self.words };
        for (line, (new, old)) in words.chunks(LINE).zip(self.before.chunks(LINE)).enumerate() {
            if new != old {
                self.changed.push(line * LINE);
            }
        }
        let start = match age {
            Ok(age) => self.changed.iter().rev().cycle().nth(age.into()).copied().unwrap_or(0),
            Err(line) => usize::from(line) * LINE % words.len(),
        };
        let line = words[start..].chunks_mut(LINE).next().expect("a word");
        let mut bytes = line.iter().flat_map(|word| word.to_le_bytes()).collect();
        edit.apply(&mut bytes);
        for (word, bytes) in line.iter_mut().zip(bytes.as_chunks().0) {
            *word = u64::from_le_bytes(*bytes);
        }
        self.before.copy_from_slice(words);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made.
        unsafe { mm::munmap(self.words.cast(), 8 * self.words.len()) }.unwrap();
    }
}
