//! A send or a receive under way.

use pml::{Deadline, Holder, Raw, Status, Waitable, Worker};

/// How a transfer went. There is no status if its peer was `MPI_PROC_NULL`.
pub(crate) type Outcome = pml::Result<Option<Status>>;

/// Contiguous data on the worker without a lock: the kind that must not allocate.
pub(crate) type Direct = pml::Request<&'static Worker, Raw>;

pub(crate) enum Transfer {
    Direct(Direct),
    /// Any other kind of `pml` request.
    Boxed(Box<dyn Operation>),
    /// A send and a receive. The outcome is the receive's, unless the send fails.
    Pair(Box<(Transfer, Transfer)>),
    /// There was nothing to wait for.
    Null,
}

/// A `pml` request, whatever its worker and buffer.
pub(crate) trait Operation {
    fn pending(&self) -> &dyn Waitable;
    fn wait_until(&self, until: Deadline) -> bool;
    fn outcome(&self) -> Option<pml::Result<Status>>;
    fn cancel(&self);
    fn wait(self: Box<Self>) -> pml::Result<Status>;
}

impl<H: Holder, B> Operation for pml::Request<H, B> {
    fn pending(&self) -> &dyn Waitable {
        self
    }

    fn wait_until(&self, until: Deadline) -> bool {
        self.wait_until(until).is_ok()
    }

    fn outcome(&self) -> Option<pml::Result<Status>> {
        self.outcome()
    }

    fn cancel(&self) {
        self.cancel();
        self.retract();
    }

    fn wait(self: Box<Self>) -> pml::Result<Status> {
        Ok((*self).wait()?.0)
    }
}

impl Transfer {
    pub(crate) fn boxed(request: impl Operation + 'static) -> Self {
        Self::Boxed(Box::new(request))
    }

    pub(crate) fn pair(send: Self, receive: Self) -> Self {
        Self::Pair(Box::new((send, receive)))
    }

    /// The operation that is holding it up, or else the last one. A pair whose send has failed
    /// gives up on its receive here.
    fn operation(&self) -> Option<&dyn Operation> {
        match self {
            Self::Direct(request) => Some(request),
            Self::Boxed(operation) => Some(&**operation),
            Self::Pair(pair) => match pair.0.outcome() {
                None => pair.0.operation(),
                Some(sent) => {
                    if sent.is_err() {
                        pair.1.cancel();
                    }
                    pair.1.operation()
                }
            },
            Self::Null => None,
        }
    }

    /// What to wait for next. With `None` the transfer is over.
    pub(crate) fn pending(&self) -> Option<&dyn Waitable> {
        self.operation().map(Operation::pending)
    }

    /// Makes progress until it is over or the deadline passes, and says which.
    pub(crate) fn wait_until(&self, until: Deadline) -> bool {
        let sent = if let Self::Pair(pair) = self { pair.0.wait_until(until) } else { true };
        sent && self.operation().is_none_or(|operation| operation.wait_until(until))
    }

    /// What [`wait`](Self::wait) would say, if it is over. Makes no progress.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        let sent = if let Self::Pair(pair) = self { pair.0.outcome()? } else { Ok(None) };
        let last = self.operation().map_or(Some(Ok(None)), |it| Some(it.outcome()?.map(Some)))?;
        Some(sent.and(last))
    }

    /// Cancels an operation that nothing has matched; of a pair, the receive.
    pub(crate) fn cancel(&self) {
        match self {
            Self::Pair(pair) => pair.1.cancel(),
            _ => self.operation().into_iter().for_each(Operation::cancel),
        }
    }

    pub(crate) fn wait(self) -> Outcome {
        match self {
            Self::Direct(request) => Ok(Some(request.wait()?.0)),
            Self::Boxed(operation) => operation.wait().map(Some),
            Self::Pair(pair) => pair.1.wait_after(pair.0.wait().map(drop)),
            Self::Null => Ok(None),
        }
    }

    /// Ends the receive of a send-receive. It lets go of its buffer even if the send has failed.
    pub(crate) fn wait_after(self, sent: pml::Result<()>) -> Outcome {
        if sent.is_err() {
            self.cancel();
        }
        let received = self.wait();
        sent.and(received)
    }
}
