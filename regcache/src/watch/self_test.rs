//! Checks that this kernel reports changes the way the cache relies on.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::Timespec;

use super::maps::Maps;
use super::sys::Page;
use super::uffd::{Event, Uffd};
use super::{failed, spawn};
use crate::Reason;
use crate::span::Span;

/// Has other threads discard and unmap watched pages, and returns `uffd` if each change was
/// reported and `check_drained` failed for as long as any report was unread.
///
/// On failure, closing `uffd` lets the threads finish.
pub(super) fn run(uffd: Uffd, maps: &Maps) -> Result<Uffd, Reason> {
    let first = Changer::start(&uffd, Page::discard)?;
    first.expect(Event::Discarding)?;
    first.wait_for_report()?;
    // Before Linux 5.15, the first of two changes to finish made that check succeed.
    let second = Changer::start(&uffd, |_| ())?;
    second.wait_for_hole(maps);
    for changer in [first, second] {
        changer.expect(Event::Unmapped)?;
        require(changer.thread.join().is_ok())?;
    }
    require(uffd.check_drained().is_ok()).map(|()| uffd)
}

fn require(condition: bool) -> Result<(), Reason> {
    condition.then_some(()).ok_or(Reason::SelfTest)
}

/// A thread that changes a watched page, and then unmaps it.
struct Changer<'a> {
    uffd: &'a Uffd,
    span: Span,
    thread: JoinHandle<()>,
}

impl<'a> Changer<'a> {
    fn start(uffd: &'a Uffd, change: fn(&Page)) -> Result<Self, Reason> {
        // The thread comes first: if this one dropped a watched page, nobody would read the event.
        let (sender, pages) = mpsc::channel();
        let thread = spawn(move || pages.iter().for_each(|page| change(&page)))?;
        let page = Page::map().map_err(failed("mmap"))?;
        let span = page.span();
        uffd.watch(span).map_err(failed("UFFDIO_REGISTER"))?;
        sender.send(page).expect("the thread listens until the sender is gone");
        Ok(Self { uffd, span, thread })
    }

    fn wait_for_report(&self) -> Result<(), Reason> {
        while self.uffd.wait(Some(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 })) != Ok(true) {
            require(!self.thread.is_finished())?;
        }
        Ok(())
    }

    /// Waits until the unmapping is under way. It gives up before long, since another thread
    /// may have mapped the address again; that can only make the test easier to pass.
    fn wait_for_hole(&self, maps: &Maps) {
        for _ in 0..10_000 {
            if maps.private_anonymous(self.span.start) != Some(self.span) {
                return;
            }
            thread::sleep(Duration::from_micros(50));
        }
    }

    /// Requires the oldest report to be this `event`, and `check_drained` to fail until it is read.
    fn expect(&self, event: fn(Span) -> Event) -> Result<(), Reason> {
        self.wait_for_report()?;
        require(self.uffd.check_drained() == Err(Reason::Changing))?;
        let mut reported = None;
        self.uffd.read::<1>(|event| reported = Some(event));
        require(reported == Some(event(self.span)))
    }
}
