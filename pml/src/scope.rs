//! Operations in flight on borrowed buffers.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;

use crate::buffer::Loan;
use crate::driver::Driver;
use crate::engine::Ticket;
use crate::{Dest, Error, Exclusive, Pattern, Request, Result, Sharing, Sink, Source, Worker};

/// Starts operations on borrowed buffers; see [`Worker::scope`].
pub struct Scope<'scope, 'env: 'scope, M: Sharing = Exclusive> {
    worker: &'env Worker<M>,
    /// Every operation that may still be in flight.
    tickets: RefCell<Vec<Ticket>>,
    /// Invariant in both, as `std::thread::Scope` is and for its reasons.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<M: Sharing> Worker<M> {
    /// Runs `body`, which may start operations on borrowed buffers, then waits for all of them.
    ///
    /// If `body` fails or panics, receives that have not matched are cancelled first, and sends
    /// that have not are taken back, which needs their receivers to make a call.
    ///
    /// ```
    /// use pml::{Tag, Worker};
    ///
    /// let worker = Worker::join()?;
    /// let me = (worker.rank(), Tag(0));
    /// let mut row = [1.0, 2.0, 0.0, 0.0];
    /// let (inner, halo) = row.split_at_mut(2);
    /// worker.scope(|scope| {
    ///     scope.irecv(me, halo);
    ///     scope.isend(me, inner);
    ///     Ok(())
    /// })?;
    /// assert_eq!(row, [1.0, 2.0, 1.0, 2.0_f64]);
    /// # Ok::<(), pml::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// That of `body`, or else of the first operation that failed without `body` waiting for it.
    /// Being cancelled is no failure here.
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<R>,
    ) -> Result<R> {
        /// Runs however `body` ends, and finds nothing to do if all went well.
        struct Recall<'a, M: Sharing>(&'a Worker<M>, &'a RefCell<Vec<Ticket>>);
        impl<M: Sharing> Drop for Recall<'_, M> {
            fn drop(&mut self) {
                let tickets = self.1.take();
                self.0.with(|engine| {
                    for &ticket in &tickets {
                        engine.cancel(ticket);
                        engine.retract(ticket);
                    }
                });
                let _ = finish_all(self.0, &tickets);
                self.0.with(|engine| engine.spare_tickets = tickets);
            }
        }

        let mut tickets =
            self.with(|engine| std::mem::take(&mut engine.spare_tickets)).unwrap_or_default();
        tickets.clear();
        let scope = Scope { worker: self, tickets: RefCell::new(tickets), lifetimes: PhantomData };
        let _recall = Recall(self, &scope.tickets);
        let result = body(&scope)?;
        let mut tickets = scope.tickets.borrow_mut();
        let outcome = finish_all(self, &tickets);
        tickets.clear();
        outcome.map(|()| result)
    }
}

/// Waits for each ticket that no request has redeemed.
fn finish_all<M: Sharing>(worker: &Worker<M>, tickets: &[Ticket]) -> Result<()> {
    let mut outcome = Ok(());
    for &ticket in tickets {
        if worker.with(|engine| engine.is_outstanding(ticket)) != Some(false) {
            match worker.finish(ticket) {
                Ok(_) | Err(Error::Cancelled) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }
    outcome
}

impl<'scope, M: Sharing> Scope<'scope, '_, M> {
    /// Starts sending `data`.
    #[inline]
    pub fn isend<S: Source + ?Sized>(
        &'scope self,
        dest: impl Into<Dest>,
        data: &'scope S,
    ) -> Request<&'scope Worker<M>, &'scope S> {
        let (dest, buf) = (dest.into(), data.readable());
        // SAFETY: `data` is borrowed for the whole scope, which does not end before the send.
        let ticket = self.track(unsafe { self.worker.start_send(dest, buf) });
        Request::scoped(self.worker, ticket, Loan::new(data))
    }

    /// Starts receiving into `buffer`. Waiting for the request gives the borrow back early.
    #[inline]
    pub fn irecv<S: Sink + ?Sized>(
        &'scope self,
        from: impl Into<Pattern>,
        buffer: &'scope mut S,
    ) -> Request<&'scope Worker<M>, &'scope mut S> {
        let mut loan = Loan::new(buffer);
        let (from, buf) = (from.into(), (**loan.get_mut()).writable());
        // SAFETY: `buffer` is borrowed for the whole scope, which does not end before the receive,
        // and the request gives the borrow back only after it.
        let ticket = self.track(self.worker.start(|engine| unsafe { engine.receive(from, buf) }));
        Request::scoped(self.worker, ticket, loan)
    }

    #[inline(always)]
    fn track(&self, ticket: Ticket) -> Ticket {
        if !ticket.is_sent() {
            let mut tickets = self.tickets.borrow_mut();
            if tickets.len() == tickets.capacity() {
                // A long-lived scope must not grow with every operation that it has ever seen.
                self.worker.with(|engine| tickets.retain(|&ticket| engine.is_outstanding(ticket)));
                let len = tickets.len();
                tickets.reserve(len);
            }
            tickets.push(ticket);
        }
        ticket
    }
}

impl<M: Sharing> fmt::Debug for Scope<'_, '_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
