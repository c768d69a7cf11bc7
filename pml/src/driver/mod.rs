//! Who may run the engine, and how they wait: one owner without a lock, or many threads with one.

mod background;
mod backoff;
mod exclusive;
mod shared;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
pub(crate) use backoff::Backoff;
use btl::Memory;
pub use exclusive::Exclusive;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use shared::Shared;

use crate::buffer::Buf;
use crate::compose::MAX_TRANSPORTS;
use crate::engine::{Awaited, Dropped, Engine, Id, Ticket};
use crate::envelope::Mode;
use crate::{Deadline, Dest, Error, Handle, Result, Status, Worker};

/// Who may use a [`Worker`]: [`Exclusive`] or [`Shared`]. Code that serves both takes a
/// `&Worker<impl Sharing>`.
#[expect(private_bounds, reason = "sealed")]
pub trait Sharing: Keeper {}
impl Sharing for Exclusive {}
impl Sharing for Shared {}

/// A driver that owns its engine.
pub(crate) trait Keeper: Driver {
    /// Kept outside the engine, so that a convertor can ask for it.
    fn device_memory(&self) -> Option<&Arc<dyn Memory>>;
}

/// What a [`Request`](crate::Request) or [`Message`](crate::Message) keeps of its worker: a
/// reference to a [`Worker`], or a [`Handle`].
#[expect(private_bounds, reason = "sealed")]
pub trait Holder: Driver {}
impl<M: Sharing> Holder for &Worker<M> {}
impl Holder for Handle {}

pub(crate) trait Driver {
    /// Runs `work` on the engine, unless this thread is inside it already.
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R>;

    /// Runs `work` if the engine can be had without a lock. It must neither panic nor end an
    /// operation that has an owner, which spares the checks that [`with`](Self::with) makes.
    #[inline(always)]
    fn briefly<R>(&self, _work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        None
    }

    /// Makes progress until `check` has an answer.
    ///
    /// # Errors
    ///
    /// Only [`Error::TimedOut`] and [`Error::Reentered`].
    fn block<R>(&self, until: Deadline, check: impl FnMut(&mut Engine) -> Option<R>) -> Result<R>;

    /// Sees to it that operations in flight move while the user makes no call, if it can.
    #[inline(always)]
    fn keep_moving(&self) {}

    /// Leaves something that was dropped inside the engine for it to deal with afterwards.
    fn defer(&self, dropped: Dropped);

    /// The same for all holders of one worker, and for no other.
    fn identity(&self) -> *const ();

    /// Waits for an operation, and redeems it if it was a plain success. If not, go on with
    /// [`redeem`](Self::redeem); keeping errors out of here keeps the status in registers.
    #[inline(always)]
    fn wait_plain(&self, id: Id) -> Option<Status> {
        let ready = self.briefly(
            #[inline(always)]
            |engine| engine.has_outcome(id).then(|| engine.redeem_plain(id))?,
        );
        if ready.is_some() {
            return ready;
        }
        let over = move |engine: &mut Engine| engine.has_outcome(id).then_some(());
        self.block(Deadline::Never, over).ok()?;
        self.with(
            #[inline(always)]
            |engine| engine.redeem_plain(id),
        )?
    }

    /// The outcome of an operation that is over, unless this thread is inside the engine.
    #[inline(never)]
    fn redeem(&self, id: Id) -> Option<Result<Status>> {
        self.with(|engine| engine.redeem(id))?
    }

    /// The outcome of an operation that the caller started, which is then over. A caller inside
    /// the engine has started none.
    #[inline(always)]
    fn finish(&self, ticket: Ticket) -> Result<Status> {
        match ticket.id() {
            Some(id) => match self.wait_plain(id) {
                Some(status) => Ok(status),
                None => self.redeem(id).unwrap_or(Err(Error::Reentered)),
            },
            None => ticket.outcome(),
        }
    }

    #[inline(always)]
    fn start(&self, start: impl FnOnce(&mut Engine) -> Ticket) -> Ticket {
        self.with(start).unwrap_or(Ticket::REENTERED)
    }

    /// Starts a send that the caller will not wait for at once. Such sends come in runs, where the
    /// shortest are a tenth quicker for being tried first.
    ///
    /// # Safety
    ///
    /// As for [`Engine::send`].
    #[inline(always)]
    unsafe fn start_send(&self, dest: Dest, buf: Buf) -> Ticket {
        // SAFETY: as the caller promises.
        unsafe {
            match self.briefly(
                #[inline(always)]
                |engine| engine.send_at_once(dest, buf).then_some(()),
            ) {
                Some(()) => Ticket::sent(dest.key, buf.len),
                None => {
                    let ticket = self.start(
                        #[inline(always)]
                        |engine| engine.send(dest, buf, Awaited::Later),
                    );
                    // A buffered send goes on behind a ticket that says it is over.
                    if dest.mode == Mode::Buffered {
                        self.keep_moving();
                    }
                    ticket
                }
            }
        }
    }

    fn try_with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.with(work).ok_or(Error::Reentered)
    }
}

impl<D: Driver> Driver for &D {
    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        (**self).with(work)
    }

    #[inline(always)]
    fn briefly<R>(&self, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        (**self).briefly(work)
    }

    #[inline(always)]
    fn block<R>(&self, until: Deadline, check: impl FnMut(&mut Engine) -> Option<R>) -> Result<R> {
        (**self).block(until, check)
    }

    #[inline(always)]
    fn keep_moving(&self) {
        (**self).keep_moving();
    }

    fn defer(&self, dropped: Dropped) {
        (**self).defer(dropped);
    }

    fn identity(&self) -> *const () {
        (**self).identity()
    }
}

/// Sleeps until a descriptor is readable or the deadline passes. It may also end for no reason.
pub(crate) fn sleep_on<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>, until: Deadline) {
    if until == Deadline::Now {
        return std::thread::yield_now();
    }
    let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
    let timeout = until.left().and_then(|left| Timespec::try_from(left).ok());
    let mut set: ArrayVec<_, MAX_TRANSPORTS> = descriptors.map(readable).collect();
    let _ = poll(&mut set, timeout.as_ref());
}
