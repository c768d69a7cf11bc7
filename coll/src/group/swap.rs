//! Sending one message while receiving another, whether or not the send succeeds.

use std::task::Poll;

use pml::{Context, Dest, Operation, Pattern, Port, Result, Sharing, Task, Worker};

type Outgoing<'a> = (Dest, &'a [u8]);
type Incoming<'a> = (Pattern, &'a mut [u8]);

/// A task, since a scope's requests would not fit a small stack in unoptimised code.
struct Swap<'a> {
    /// The messages, until they have started.
    messages: Option<(Outgoing<'a>, Incoming<'a>)>,
    send: Option<Operation>,
    receive: Option<Operation>,
    received: Result<()>,
}

impl Task for Swap<'_> {
    fn advance(&mut self, port: &mut Port<'_>) -> Poll<()> {
        if let Some(((to, data), (from, buffer))) = self.messages.take() {
            // SAFETY: both stay borrowed until the task has been run to its end, and so have their
            // operations.
            let (send, receive) = unsafe { (port.send(to, data), port.receive(from, buffer)) };
            self.send = send.unwrap_or(None);
            self.received = receive.map(|operation| self.receive = Some(operation));
        }
        if let Some(send) = self.send.take_if(|send| port.is_over(*send)) {
            let _ = port.finish(send);
        }
        if let Some(receive) = self.receive.take_if(|receive| port.is_over(*receive)) {
            self.received = port.finish(receive).map(drop);
        }
        if self.send.or(self.receive).is_none() { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Gives only the receive's error. A send fails when its rank is gone, which those that wait for
/// that rank find out for themselves.
#[inline(never)]
pub(super) fn swap(
    worker: &Worker<impl Sharing>,
    outgoing: Outgoing<'_>,
    incoming: Incoming<'_>,
) -> Result<()> {
    let mut swap =
        Swap { messages: Some((outgoing, incoming)), send: None, receive: None, received: Ok(()) };
    worker.run(Context::default(), &mut swap).and(swap.received)
}
