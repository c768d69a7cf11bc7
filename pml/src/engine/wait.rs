//! Making progress until something has happened, and sleeping meanwhile.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread;

use btl::Armed;
use rustix::event::epoll;

use super::Engine;
use super::progress::FAIR;
use crate::driver::{Backoff, sleep_on};
use crate::{Deadline, Error, Result};

/// The most rounds in a call that does not wait.
const BATCH: u32 = 64;

impl Engine {
    /// Makes progress without waiting, until `check` has an answer or there is nothing to do.
    pub(crate) fn attempt<R>(
        &mut self,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        for _ in 0..BATCH {
            if let Some(answer) = check(self) {
                return Some(answer);
            }
            if !(self.progress() || self.glance()) {
                // A loop around a test must not keep the awaited rank off a shared core.
                self.fruitless = self.fruitless.wrapping_add(1);
                if self.fruitless.is_multiple_of(256) {
                    thread::yield_now();
                }
                return None;
            }
            self.fruitless = 0;
        }
        check(self)
    }

    /// Makes progress until `check` has an answer or the deadline passes.
    #[inline(always)]
    pub(crate) fn block<R>(
        &mut self,
        deadline: Deadline,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        check(self).or_else(|| self.keep_checking(deadline, check))
    }

    #[inline(never)]
    fn keep_checking<R>(
        &mut self,
        deadline: Deadline,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        let mut backoff = Backoff::default();
        loop {
            if deadline.has_passed() {
                return self.attempt(check);
            }
            if self.progress() {
                backoff = Backoff::default();
            } else if backoff.is_spent(&self.settings.spin) {
                self.sleep(deadline);
            }
            if let Some(answer) = check(self) {
                return Some(answer);
            }
        }
    }

    #[cold]
    fn sleep(&mut self, deadline: Deadline) {
        let until = self.arm().earlier(deadline);
        sleep_on(self.descriptors(), until);
    }

    /// Gets ready to sleep on the descriptors, and says for how long that is safe.
    pub(crate) fn arm(&mut self) -> Deadline {
        if self.progress() || self.seek_a_sender() || self.fetch_waiting() || self.state.polling {
            return Deadline::Now;
        }
        self.state.counters.sleeps += 1;
        // The next round polls, and so disarms, every transport.
        self.armed = true;
        self.rounds |= FAIR - 1;
        let mut until = self.next_report.earlier(self.stall_warning.due());
        for slot in &mut self.transports.slots {
            match slot.transport.get_mut().arm() {
                Armed::Ready => return Deadline::Now,
                Armed::Until(time) => until = until.earlier(time.into()),
                Armed::Idle => {}
            }
        }
        until
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.transports.slots.iter().map(|slot| slot.transport.get().descriptor())
    }

    /// One descriptor that is readable whenever any transport's is.
    pub(crate) fn merge_descriptors(&self) -> Result<OwnedFd> {
        let merge = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for descriptor in self.descriptors() {
                epoll::add(&set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            rustix::io::Result::Ok(set)
        };
        merge().map_err(|error| Error::setup(btl::Error::os("making an epoll set", error)))
    }

    pub(crate) fn count_thread_failure(&mut self) {
        self.state.counters.thread_failures += 1;
    }
}
