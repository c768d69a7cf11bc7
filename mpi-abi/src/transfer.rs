//! A send or a receive under way.

use pml::{Deadline, Holder, Raw, Status, Worker};

/// How a transfer went. There is no status if its peer was `MPI_PROC_NULL`, or it was buffered.
pub(crate) type Outcome = pml::Result<Option<Status>>;

/// A request for contiguous data on the worker without a lock. A persistent request starts one of
/// these again and again, so it is not boxed.
type Direct = pml::Request<&'static Worker, Raw>;

pub(crate) enum Transfer {
    Direct(Direction, Direct),
    /// Any other kind of `pml` request.
    Boxed(Direction, Box<dyn Operation>),
    /// A send and a receive. The outcome is the receive's, unless the send fails.
    Pair(Box<(Transfer, Transfer)>),
    /// There was nothing to wait for.
    Null,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// A `pml` request, whatever its worker and buffer.
pub(crate) trait Operation {
    fn wait_until(&self, until: Deadline) -> bool;
    fn outcome(&self) -> Option<Outcome>;
    fn cancel(&self);
    fn retract(&self);
    fn expedite(&self) {}
    fn wait(self: Box<Self>) -> Outcome;
}

impl<H: Holder, B> Operation for pml::Request<H, B> {
    fn wait_until(&self, until: Deadline) -> bool {
        self.wait_until(until).is_ok()
    }

    fn outcome(&self) -> Option<Outcome> {
        Some(self.outcome()?.map(Some))
    }

    fn cancel(&self) {
        self.cancel();
    }

    fn retract(&self) {
        self.retract();
    }

    fn expedite(&self) {
        self.expedite();
    }

    fn wait(self: Box<Self>) -> Outcome {
        Ok(Some((*self).wait()?.0))
    }
}

impl Transfer {
    pub(crate) fn boxed(direction: Direction, request: impl Operation + 'static) -> Self {
        Self::Boxed(direction, Box::new(request))
    }

    pub(crate) fn pair(send: Self, receive: Self) -> Self {
        Self::Pair(Box::new((send, receive)))
    }

    /// The first operation that is not over, or else the last one. A pair whose send has failed
    /// gives up on its receive here.
    fn operation(&self) -> Option<&dyn Operation> {
        match self {
            Self::Direct(_, request) => Some(request),
            Self::Boxed(_, operation) => Some(&**operation),
            Self::Pair(pair) => match pair.0.outcome() {
                None => pair.0.operation(),
                Some(sent) => {
                    if sent.is_err() {
                        pair.1.cancel_receive();
                    }
                    pair.1.operation()
                }
            },
            Self::Null => None,
        }
    }

    /// Makes progress until it is over or the deadline passes, and says which.
    pub(crate) fn wait_until(&self, until: Deadline) -> bool {
        let sent = if let Self::Pair(pair) = self { pair.0.wait_until(until) } else { true };
        sent && self.operation().is_none_or(|operation| operation.wait_until(until))
    }

    /// What [`wait`](Self::wait) would say, if it is over. Makes no progress.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        let sent = if let Self::Pair(pair) = self { pair.0.outcome()? } else { Ok(None) };
        let last = self.operation().map_or(Some(Ok(None)), Operation::outcome)?;
        Some(sent.and(last))
    }

    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Direct(_, request) => request.outcome().is_some(),
            _ => self.outcome().is_some(),
        }
    }

    pub(crate) fn is_receive(&self) -> bool {
        matches!(self, Self::Direct(Direction::Receive, _) | Self::Boxed(Direction::Receive, _))
    }

    /// Cancels a lone receive, unless a message has matched it.
    pub(crate) fn cancel_receive(&self) {
        self.operation().into_iter().for_each(Operation::cancel);
    }

    /// Takes back a lone send, unless a receive has matched it or it has left without a handshake.
    pub(crate) fn retract(&self) {
        self.operation().into_iter().for_each(Operation::retract);
    }

    /// Lets a lone send end without its receive.
    pub(crate) fn expedite(&self) {
        self.operation().into_iter().for_each(Operation::expedite);
    }

    /// Cancels what nothing has matched. Returns `false`, and does nothing, for a send-receive that
    /// is under way: either half may be matched while the other is being cancelled, and one status
    /// could not report that.
    pub(crate) fn try_cancel(&self) -> bool {
        match self {
            Self::Pair(pair) => match &**pair {
                (Self::Null, only) | (only, Self::Null) => return only.try_cancel(),
                _ => return self.is_over(),
            },
            _ if self.is_receive() => self.cancel_receive(),
            _ => self.retract(),
        }
        true
    }

    pub(crate) fn wait(self) -> Outcome {
        match self {
            Self::Direct(_, request) => Ok(Some(request.wait()?.0)),
            Self::Boxed(_, operation) => operation.wait(),
            Self::Pair(pair) => pair.1.wait_after(pair.0.wait().map(drop)),
            Self::Null => Ok(None),
        }
    }

    /// Ends the receive of a send-receive. If the send has failed, no status will tell the program
    /// of a message, so none is consumed.
    pub(crate) fn wait_after(self, sent: pml::Result<()>) -> Outcome {
        let Err(error) = sent else { return self.wait() };
        self.cancel_receive();
        // Dropping it puts its message back. It must be over first, to let go of the buffer.
        self.wait_until(Deadline::Never);
        drop(self);
        Err(error)
    }
}
