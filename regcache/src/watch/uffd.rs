//! The kernel's userfaultfd interface, as far as it is needed here.

use std::os::fd::OwnedFd;

use linux_raw_sys::general::{
    UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, uffd_msg,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::{failed, sys};
use crate::Reason;
use crate::span::Span;

/// A `uffd_msg`: the event's code in the first byte, then three words.
type Message = [[u8; 8]; 4];

static_assertions::assert_eq_size!(Message, uffd_msg);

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
        let uffd = Self(sys::userfaultfd().map_err(failed("userfaultfd"))?);
        let features =
            UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_UNMAP;
        sys::enable_features(&uffd.0, features).map_err(failed("UFFDIO_API"))?;
        Ok(uffd)
    }

    pub(super) fn watch(&self, span: Span) -> Result<(), Errno> {
        sys::register(&self.0, span)
    }

    /// Succeeds if no change to watched memory is waiting for its event to be read.
    ///
    /// The kernel checks that before it rejects the empty range, which makes this the cheapest way
    /// to ask. No manual promises that order, so the self-test checks it.
    #[inline]
    pub(super) fn check_drained(&self) -> Result<(), Reason> {
        match sys::unprotect_nothing(&self.0) {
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
            match u32::from(*code) {
                UFFD_EVENT_UNMAP => each(Event::Unmapped(Span { start, end })),
                UFFD_EVENT_REMAP => each(Event::Moved(Span::saturating(start, len))),
                UFFD_EVENT_REMOVE => each(Event::Discarding(Span { start, end })),
                _ => {}
            }
        }
    }
}
