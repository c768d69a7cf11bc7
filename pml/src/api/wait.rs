//! Waiting for several requests at once.

use std::ptr;

use crate::driver::Driver;
use crate::engine::Engine;
use crate::requests::Ticket;
use crate::{Deadline, Error, Holder, Request, Result, Sharing, Worker};

/// What [`Worker::wait_any`] and its kin wait for: a [`Request`], a
/// reference to one, or an `Option` of either. Requests of mixed types go as `&dyn Waitable`.
#[expect(private_bounds, reason = "sealed")]
pub trait Waitable: Ticketed {}
impl<T: Ticketed> Waitable for T {}

pub(crate) trait Ticketed {
    /// The worker's identity and the ticket, if there is an operation.
    fn parts(&self) -> Option<(*const (), Ticket)>;

    #[inline]
    fn is_done_in(&self, engine: &mut Engine) -> Option<bool> {
        self.parts().map(|(_, ticket)| engine.requests().is_done(ticket))
    }
}

impl<H: Holder, B> Ticketed for Request<H, B> {
    #[inline]
    fn parts(&self) -> Option<(*const (), Ticket)> {
        Some((ptr::from_ref(self.holder.driver().outside()).cast(), self.ticket))
    }
}

impl<T: Ticketed + ?Sized> Ticketed for &T {
    #[inline]
    fn parts(&self) -> Option<(*const (), Ticket)> {
        (**self).parts()
    }
}

impl<T: Ticketed> Ticketed for Option<T> {
    #[inline]
    fn parts(&self) -> Option<(*const (), Ticket)> {
        self.as_ref()?.parts()
    }
}

impl<M: Sharing> Worker<M> {
    /// Waits until one of `requests` is done, and returns its position. `None` elements are
    /// skipped; if all are, so is the wait.
    pub fn wait_any(
        &self,
        requests: &[impl Waitable],
        until: impl Into<Deadline>,
    ) -> Result<Option<usize>> {
        if !self.has_any(requests)? {
            return Ok(None);
        }
        let mut seen = None;
        self.driver.block(until.into(), |engine| {
            let completions = engine.requests().completions();
            if seen.replace(completions) == Some(completions) {
                return None;
            }
            requests.iter().position(|request| request.is_done_in(engine) == Some(true)).map(Some)
        })
    }

    /// Like [`wait_any`](Self::wait_any), but returns the positions of all that are done.
    pub fn wait_some(
        &self,
        requests: &[impl Waitable],
        until: impl Into<Deadline>,
    ) -> Result<Vec<usize>> {
        self.wait_any(requests, until)?;
        self.driver.try_with(|engine| {
            (0..requests.len())
                .filter(|&at| requests[at].is_done_in(engine) == Some(true))
                .collect()
        })
    }

    /// Waits until all of `requests` are done, well or not. Each one's `wait` then returns at once.
    pub fn wait_all(&self, requests: &[impl Waitable], until: impl Into<Deadline>) -> Result<()> {
        self.has_any(requests)?;
        let mut rest = requests.iter().peekable();
        self.driver.block(until.into(), |engine| {
            while rest.next_if(|request| request.is_done_in(engine) != Some(false)).is_some() {}
            rest.peek().is_none().then_some(())
        })
    }

    /// How many operations have ended so far, apart from sends that ended as they started.
    pub fn completions(&self) -> Result<u64> {
        self.driver.try_with(|engine| engine.requests().completions())
    }

    /// Makes progress until [`completions`](Self::completions) is above `count`. To wait for any of
    /// a set that is no slice of requests, read the count, look at each member, call this, and repeat.
    pub fn wait_for_completions(&self, count: u64, until: impl Into<Deadline>) -> Result<()> {
        self.driver.block(until.into(), |it| (it.requests().completions() > count).then_some(()))
    }

    /// Checks that `requests` are this worker's, and says whether there are any.
    fn has_any(&self, requests: &[impl Waitable]) -> Result<bool> {
        let mut owners = requests.iter().filter_map(|request| request.parts()).peekable();
        let any = owners.peek().is_some();
        let are_ours =
            owners.all(|(owner, _)| owner == ptr::from_ref(self.driver.outside()).cast());
        if are_ours { Ok(any) } else { Err(Error::ForeignRequest) }
    }
}
