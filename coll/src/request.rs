//! Collectives that are under way, or ready to start again.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::task::{Context, Poll};

use pml::{Deadline, Handle, Holder, Port, Task, Waitable};

use crate::executor::Executor;
use crate::pinned::Pinned;
use crate::{Collective, Error};

/// A [`Collective`] with the memory that running it takes. A [`Request`] gives one back, and
/// [starting](crate::Group::start) that again needs no more. In between, reach the buffers through
/// it.
pub struct Persistent<C>(pub(crate) Box<Parts<C>>);

pub(crate) struct Parts<C> {
    /// `None` before the first start.
    pub(crate) executor: Option<Box<Executor>>,
    pub(crate) collective: Pinned<C>,
}

impl<C: Send> Task for Parts<C> {
    fn advance(&mut self, port: &mut Port<'_>) -> Poll<()> {
        self.executor.as_mut().map_or(Poll::Ready(()), |executor| executor.advance(port))
    }
}

impl<T, I, O, R> From<Collective<T, I, O, R>> for Persistent<Collective<T, I, O, R>> {
    fn from(collective: Collective<T, I, O, R>) -> Self {
        Self(Box::new(Parts { executor: None, collective: Pinned::new(Box::new(collective)) }))
    }
}

impl<C> Persistent<C> {
    /// The collective alone, to move its buffers out.
    pub fn into_inner(self) -> C {
        *self.0.collective.into_box()
    }
}

impl<C> Deref for Persistent<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.collective.get()
    }
}

impl<C> DerefMut for Persistent<C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0.collective.get_mut()
    }
}

impl<C: fmt::Debug> fmt::Debug for Persistent<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Persistent").field(&**self).finish()
    }
}

/// A collective under way, which moves whenever its worker does. With a [`Handle`] it is also a
/// future.
///
/// Other ranks depend on it, so it cannot be cancelled. Dropping the request lets it go on, and
/// drops its buffers at the end. Closing the worker before that makes it fail.
#[must_use = "dropping the request hides how the collective went"]
pub struct Request<H: Holder, C>(pub(crate) pml::Request<H, Box<Parts<C>>>);

impl<H: Holder, C> Request<H, C> {
    /// Waits until the collective is over, and hands it back, on errors too.
    pub fn wait(self) -> Result<Persistent<C>, Failed<C>> {
        hand_back(self.0.wait().map(|(_, parts)| parts))
    }

    /// Makes progress until it is over, well or not, as [`pml::Request::wait_until`] does.
    pub fn wait_until(&self, until: impl Into<Deadline>) -> pml::Result<()> {
        self.0.wait_until(until)
    }

    /// Makes some progress, and says whether it is over.
    #[must_use = "to make progress alone, call `Worker::progress`"]
    pub fn test(&self) -> bool {
        self.0.test()
    }

    /// Whether it is over. It makes no progress.
    pub fn is_over(&self) -> bool {
        self.0.outcome().is_some()
    }

    /// What [`Worker::wait_any`](pml::Worker::wait_any) and its kin take, beside sends and
    /// receives.
    pub fn as_waitable(&self) -> &dyn Waitable {
        &self.0
    }
}

pub(crate) fn hand_back<C>(
    ran: Result<Box<Parts<C>>, pml::Failed<Box<Parts<C>>>>,
) -> Result<Persistent<C>, Failed<C>> {
    let (ran, mut parts) = match ran {
        Ok(parts) => (Ok(()), parts),
        Err(failed) => (Err(failed.error), failed.buffer),
    };
    match parts.executor.as_mut().expect("it has been started").outcome(ran) {
        Ok(()) => Ok(Persistent(parts)),
        Err(error) => Err(Failed { error, collective: Persistent(parts) }),
    }
}

impl<C> Future for Request<Handle, C> {
    type Output = Result<Persistent<C>, Failed<C>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(task).map(|ran| hand_back(ran.map(|(_, parts)| parts)))
    }
}

impl<H: Holder, C> fmt::Debug for Request<H, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An error, with the collective that it ended. `?` turns it into the [`Error`] alone.
#[non_exhaustive]
pub struct Failed<C> {
    /// What went wrong.
    pub error: Error,
    /// The collective, whose buffers nothing else uses any more. Its output may be partly written.
    pub collective: Persistent<C>,
}

impl<C> From<Failed<C>> for Error {
    fn from(failed: Failed<C>) -> Self {
        failed.error
    }
}

impl<C> fmt::Debug for Failed<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<C> fmt::Display for Failed<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.error)
    }
}

impl<C> std::error::Error for Failed<C> {}
