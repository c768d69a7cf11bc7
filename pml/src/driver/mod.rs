//! Who may run the engine, and how they wait: one owner without a lock, or many threads with one.

mod background;
mod backoff;
mod debugger;
mod exclusive;
mod lock;
mod outside;
mod owned;
mod shared;
mod start;
mod wait;

pub(crate) use backoff::Backoff;
pub use debugger::tagwire_dump;
pub use exclusive::Exclusive;
use matching::Entry;
pub(crate) use outside::Outside;
pub(crate) use owned::GRACE;
pub use shared::Shared;
pub(crate) use start::{start_receive, start_send};

use self::owned::OwnedEngine;
use crate::buffer::Buf;
use crate::engine::{Engine, Wait};
use crate::requests::{Id, Role, Ticket};
use crate::{Deadline, Error, Pattern, Result, Status};

/// The owner of an engine, which decides who may run it.
pub(crate) trait Driver {
    /// How to wait without leaving the engine, if nobody else can need that meanwhile.
    const WAIT_INSIDE: Option<Wait> = None;

    fn outside(&self) -> &Outside;

    /// Runs `work` on the engine, unless this thread is inside it already.
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R>;

    /// The fast path's way in: runs `work` if the engine can be had without a call. `work` must not
    /// panic while it changes the engine, nor end an operation that has a waiter, which spares the
    /// checks that [`with`](Self::with) makes.
    fn try_quickly<R>(&self, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R>;

    /// Makes progress until `check` has an answer.
    ///
    /// # Errors
    ///
    /// Only [`Error::TimedOut`] and [`Error::Reentered`].
    #[inline(always)]
    fn block<R>(&self, until: Deadline, check: impl FnMut(&mut Engine) -> Option<R>) -> Result<R> {
        self.block_on(None, until, check)
    }

    /// The same, where the answer comes with the end of the operation `id`, if that is given.
    fn block_on<R>(
        &self,
        id: Option<Id>,
        until: Deadline,
        check: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R>;

    /// Sees to it that operations in flight move while the user makes no call, if it can.
    #[inline(always)]
    fn keep_moving(&self) {}

    /// Waits for an operation, and takes its result if that is a plain success. If not, go on with
    /// [`take_result`](Self::take_result); keeping errors out of here keeps the status in registers.
    #[inline(always)]
    fn wait_for_success(&self, id: Id) -> Option<Status> {
        let ready = self.try_quickly(
            #[inline(always)]
            |engine| engine.requests().take_success(id),
        );
        if ready.is_some() {
            return ready;
        }
        self.when_done(
            id,
            #[inline(always)]
            |engine| engine.requests().take_success(id),
        )
    }

    /// Runs `work` once an operation is over.
    #[inline(always)]
    fn when_done<R>(&self, id: Id, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        self.wait_for(Ticket::in_flight(id), Deadline::Never).ok()?;
        self.with(work)?
    }

    /// The result of an operation that is over, unless this thread is inside the engine.
    #[inline(never)]
    fn take_result(&self, id: Id) -> Option<Result<Status>> {
        self.with(|engine| engine.take_result(id))?
    }

    /// Makes progress until an operation is over, and leaves its result to be taken.
    #[inline(always)]
    fn wait_for(&self, ticket: Ticket, until: Deadline) -> Result<()> {
        self.block_on(ticket.id(), until, move |engine| {
            engine.requests().is_done(ticket).then_some(())
        })
    }

    /// The outcome of an operation that the caller started, which is then over. A caller inside
    /// the engine has started none.
    #[inline(always)]
    fn finish(&self, ticket: Ticket) -> Result<Status> {
        let Some(id) = ticket.id() else { return ticket.outcome() };
        match self.wait_for_success(id) {
            Some(status) => Ok(status),
            None => self.take_result(id).unwrap_or(Err(Error::Reentered)),
        }
    }

    /// # Safety
    ///
    /// As for [`Engine::receive_probed`].
    unsafe fn start_probed(&self, entry: Entry, buf: Buf, role: Role) -> Ticket {
        // SAFETY: as the caller promises.
        self.with(|engine| unsafe { engine.receive_probed(entry, buf, role) })
            .unwrap_or(Ticket::REENTERED)
    }

    /// Waits for a message that `from` accepts, and passes it to `found`.
    fn probe<R>(
        &self,
        from: Pattern,
        until: Deadline,
        mut found: impl FnMut(&mut Engine, Entry) -> Result<R>,
    ) -> Result<R> {
        self.block(until, |it| Some(it.find(from).transpose()?.and_then(|entry| found(it, entry))))?
    }

    fn try_with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.with(work).ok_or(Error::Reentered)
    }
}
