//! The kernel's userfaultfd interface, as far as it is needed here.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::failed;
use crate::Reason;
use crate::span::Span;

/// Waives faults taken inside the kernel, which is what lets an unprivileged process in.
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const API_VERSION: u64 = 0xaa;
const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const REGISTER_MODE_WP: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// Takes version, features, and room for the supported requests.
const API: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 0x3f);
/// Takes start, length, mode, and room for the supported requests.
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(0xaa, 0x00);
/// Takes start, length and mode.
const WRITEPROTECT: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 0x06);

/// A `uffd_msg`: the event's code in the first byte, then three words.
type Message = [[u8; 8]; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// These addresses are no longer mapped.
    Unmapped(Span),
    /// The pages have left these addresses, which may still be mapped.
    Moved(Span),
    /// The pages will be dropped at some time after this event has been read.
    Discarding(Span),
}

pub(super) struct Uffd(OwnedFd);

impl Uffd {
    pub(super) fn open() -> Result<Self, Reason> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | USER_MODE_ONLY;
        // SAFETY: The descriptor is never used to fill, move or protect a page.
        let uffd = Self(unsafe { userfaultfd(flags) }.map_err(failed("userfaultfd"))?);
        let features = FEATURE_EVENT_REMAP | FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
        uffd.request::<API, 3>([API_VERSION, features, 0]).map_err(failed("UFFDIO_API"))?;
        Ok(uffd)
    }

    pub(super) fn watch(&self, Span { start, end }: Span) -> Result<(), Errno> {
        self.request::<REGISTER, 4>([start as u64, (end - start) as u64, REGISTER_MODE_WP, 0])
    }

    /// Succeeds if no change to watched memory is waiting for its event to be read.
    ///
    /// The kernel checks that before it rejects the empty range, which makes this the cheapest way
    /// to ask. No manual promises that order, so the self-test checks it.
    #[inline]
    pub(super) fn check_drained(&self) -> Result<(), Reason> {
        match self.request::<WRITEPROTECT, 3>([0; 3]) {
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(Errno::AGAIN) => Err(Reason::Changing),
            Err(errno) => Err(failed("UFFDIO_WRITEPROTECT")(errno)),
        }
    }

    /// Waits for an event, and says whether there is one.
    pub(super) fn wait(&self, timeout: Option<&Timespec>) -> Result<bool, Errno> {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut fds, timeout)?;
        let ready = fds[0].revents();
        if ready.contains(PollFlags::NVAL) { Err(Errno::BADF) } else { Ok(!ready.is_empty()) }
    }

    /// Reads up to `N` of the waiting events, oldest first. The calls that caused them go on.
    pub(super) fn read<const N: usize>(&self, mut each: impl FnMut(Event)) {
        let mut messages = [Message::default(); N];
        let bytes = messages.as_flattened_mut().as_flattened_mut();
        let len = rustix::io::read(&self.0, bytes).unwrap_or(0);
        for [[code, ..], words @ ..] in &messages[..len / size_of::<Message>()] {
            let [start, end, len] = words.map(|word| u64::from_ne_bytes(word) as usize);
            match *code {
                EVENT_UNMAP => each(Event::Unmapped(Span { start, end })),
                EVENT_REMAP => each(Event::Moved(Span::saturating(start, len))),
                EVENT_REMOVE => each(Event::Discarding(Span { start, end })),
                _ => {}
            }
        }
    }

    #[inline]
    fn request<const OPCODE: Opcode, const N: usize>(
        &self,
        mut words: [u64; N],
    ) -> Result<(), Errno> {
        // SAFETY: The opcodes above encode the size of their argument, which is all `u64`s, and
        // callers pass that many. None of these requests changes the contents of memory.
        unsafe { ioctl(&self.0, Updater::<OPCODE, _>::new(&mut words)) }
    }
}
