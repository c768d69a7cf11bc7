//! Who may run the engine, and how they wait: one owner without a lock, or many threads with one.

mod background;
mod backoff;
mod debugger;
mod exclusive;
mod owned;
mod shared;
mod wait;

pub use debugger::tagwire_dump;
pub use exclusive::Exclusive;
use matching::Entry;
pub(crate) use owned::GRACE;
pub use shared::Shared;

use self::owned::OwnedEngine;
use crate::buffer::Buf;
use crate::engine::Engine;
use crate::envelope::Mode;
use crate::requests::{Id, Role, Ticket};
use crate::{Deadline, Dest, Error, Pattern, Result, Status};

/// The owner of an engine, which decides who may run it.
pub(crate) trait Driver {
    /// Runs `work` on the engine, unless this thread is inside it already.
    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R>;

    /// Runs `work` if the engine can be had without a lock. It must neither panic nor end an
    /// operation that has a waiter, which spares the checks that [`with`](Self::with) makes.
    #[inline(always)]
    fn without_lock<R>(&self, _work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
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

    /// Takes the result of an operation if that is a plain success, and needs no lock.
    #[inline(always)]
    fn try_finish(&self, id: Id) -> Option<Status> {
        self.without_lock(
            #[inline(always)]
            |engine| engine.requests().take_success(id),
        )
    }

    /// Waits for an operation, and takes its result if that is a plain success. If not, go on with
    /// [`take_result`](Self::take_result); keeping errors out of here keeps the status in registers.
    #[inline(always)]
    fn wait_for_success(&self, id: Id) -> Option<Status> {
        if let ready @ Some(_) = self.try_finish(id) {
            return ready;
        }
        let over = move |engine: &mut Engine| engine.requests()[id].is_done().then_some(());
        self.block(Deadline::Never, over).ok()?;
        self.with(
            #[inline(always)]
            |engine| engine.requests().take_success(id),
        )?
    }

    /// The result of an operation that is over, unless this thread is inside the engine.
    #[inline(never)]
    fn take_result(&self, id: Id) -> Option<Result<Status>> {
        self.with(|engine| engine.take_result(id))?
    }

    /// Makes progress until an operation is over, and leaves its result to be taken.
    fn wait_for(&self, ticket: Ticket, until: Deadline) -> Result<()> {
        self.block(until, |engine| engine.requests().is_done(ticket).then_some(()))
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

    #[inline(always)]
    fn start(&self, start: impl FnOnce(&mut Engine) -> Ticket) -> Ticket {
        self.with(start).unwrap_or(Ticket::REENTERED)
    }

    /// # Safety
    ///
    /// As for [`Engine::send`].
    #[inline(always)]
    unsafe fn start_send(&self, dest: Dest, buf: Buf) -> Ticket {
        // SAFETY: as the caller promises.
        let ticket = self.start(
            #[inline(always)]
            |engine| unsafe { engine.send(dest, buf) },
        );
        // A buffered send goes on behind a ticket that says it is over.
        if dest.mode == Mode::Buffered {
            self.keep_moving();
        }
        ticket
    }

    /// Starts a send that the caller will not wait for at once. Such sends come in runs, where the
    /// shortest are a tenth quicker for being tried first.
    ///
    /// # Safety
    ///
    /// As for [`Engine::send`].
    #[inline(always)]
    unsafe fn start_isend(&self, dest: Dest, buf: Buf) -> Ticket {
        // SAFETY: as the caller promises.
        unsafe {
            match self.try_send(dest, buf) {
                true => Ticket::sent(dest.envelope, buf.len),
                false => self.start_send(dest, buf),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Engine::try_send`].
    #[inline(always)]
    unsafe fn try_send(&self, dest: Dest, buf: Buf) -> bool {
        // SAFETY: as the caller promises.
        self.without_lock(
            #[inline(always)]
            |engine| unsafe { engine.try_send(dest, buf) }.then_some(()),
        ) == Some(())
    }

    /// # Safety
    ///
    /// As for [`Engine::receive`].
    #[inline(always)]
    unsafe fn start_receive(&self, from: Pattern, buf: Buf, role: Role) -> Ticket {
        // SAFETY: as the caller promises.
        self.start(
            #[inline(always)]
            |engine| unsafe { engine.receive(from, buf, role) },
        )
    }

    /// # Safety
    ///
    /// As for [`Engine::receive_probed`].
    unsafe fn start_probed(&self, entry: Entry, buf: Buf, role: Role) -> Ticket {
        // SAFETY: as the caller promises.
        self.start(|engine| unsafe { engine.receive_probed(entry, buf, role) })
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
