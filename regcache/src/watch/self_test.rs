//! Checks that this kernel reports changes the way the cache relies on.

use std::ptr;

use rustix::event::Timespec;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::uffd::{Event, Uffd};
use super::{failed, spawn};
use crate::Reason;
use crate::span::Span;

/// Has another thread discard and unmap a watched page, and returns `uffd` if both were reported
/// and the probe failed for as long as each report was unread.
pub(super) fn run(uffd: Uffd) -> Result<Uffd, Reason> {
    let page = Page::map()?;
    let span = page.0;
    let watched = uffd.watch(span).map_err(failed("UFFDIO_REGISTER"));
    let changer = match watched.and_then(|()| spawn(move || page.discard_and_unmap())) {
        Ok(changer) => changer,
        Err(reason) => {
            // Closed first, since nobody would read the event.
            drop(uffd);
            page.discard_and_unmap();
            return Err(reason);
        }
    };

    let mut events = Vec::new();
    let mut probes_failed = true;
    while events.len() < 2 && !changer.is_finished() {
        if uffd.wait(Some(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 })) == Ok(true) {
            probes_failed &= uffd.probe() == Err(Reason::Changing);
            uffd.read(|event| events.push(event));
        }
    }
    let reported = events == [Event::Discarding(span), Event::Unmapped(span)];
    let passed = reported && probes_failed && changer.join().is_ok() && uffd.probe().is_ok();
    if passed { Ok(uffd) } else { Err(Reason::SelfTest) }
}

/// A page that nothing else refers to.
#[derive(Clone, Copy)]
struct Page(Span);

impl Page {
    fn map() -> Result<Self, Reason> {
        let len = rustix::param::page_size();
        // SAFETY: The kernel chooses an unused address.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE) };
        let start = start.map_err(failed("mmap"))?;
        // Under `mlockall` the page is born locked, and could not be discarded.
        // SAFETY: The page is ours.
        let _ = unsafe { rustix::mm::munlock(start, len) };
        Ok(Self(Span::saturating(start.expose_provenance(), len)))
    }

    fn discard_and_unmap(self) {
        let start = ptr::with_exposed_provenance_mut(self.0.start);
        // SAFETY: The page is ours, and `run` calls this once. A failure shows as a missing event.
        unsafe {
            let _ = madvise(start, self.0.len(), Advice::LinuxDontNeed);
            let _ = munmap(start, self.0.len());
        }
    }
}
