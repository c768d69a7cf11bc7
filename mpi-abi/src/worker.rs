//! One interface to both kinds of `pml` worker, which takes data of any datatype.

use std::convert::identity;
use std::task::Poll;

use pml::btl::Classifier;
use pml::{
    Context, Convert, Deadline, Dest, Exclusive, Handle, Holder, Pattern, Port, RawShape, Request,
    Status, Task, Worker,
};

use crate::abi::*;
use crate::datatype::Data;
use crate::error::{Error, Result, error};
use crate::transfer::{Direction, Transfer};

/// The worker without a lock, or behind one if threads share the library.
pub(crate) struct AnyWorker {
    pub(crate) kind: Kind,
    classifier: Classifier,
}

#[repr(u8)]
pub(crate) enum Kind {
    Exclusive(Worker<Exclusive>),
    Shared(Handle),
}

/// `pml` inlines its fast paths even into unoptimised code, where each copy takes kilobytes of its
/// caller's stack frame. A closure keeps those copies apart, and costs optimised code nothing.
#[inline(always)]
pub(crate) fn own_frame<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Evaluates `$body` with `$worker` as whichever kind this is.
macro_rules! with_worker {
    ($kind:expr, $worker:ident => $body:expr) => {
        match $kind {
            $crate::worker::Kind::Exclusive($worker) => $crate::worker::own_frame(
                #[cfg_attr(not(debug_assertions), inline(always))]
                || $body,
            ),
            $crate::worker::Kind::Shared($worker) => $crate::worker::own_frame(
                #[cfg_attr(not(debug_assertions), inline(always))]
                || $body,
            ),
        }
    };
}
pub(crate) use with_worker;

/// Evaluates `$body` with `$buffer` as what `pml` takes for `$data`: its bytes, or a convertor.
/// The convertor is boxed, so that a request can own it, unless `$hold` says otherwise.
macro_rules! with_buffer {
    ($worker:expr, $data:expr, $buffer:pat => $body:expr) => {
        with_buffer!($worker, $data, Box::new, $buffer => $body)
    };
    ($worker:expr, $data:expr, $hold:expr, $buffer:pat => $body:expr) => {
        match $data.as_raw() {
            Some(raw) => {
                let $buffer = raw;
                $body
            }
            None => {
                let $buffer = $hold(Convert($worker.packer($data)));
                $body
            }
        }
    };
}

/// A message that a matched probe has set aside.
pub(crate) trait MatchedMessage {
    fn status(&self) -> Status;
    fn receive(self: Box<Self>, worker: &AnyWorker, data: &Data) -> Transfer;
}

impl<H: Holder + 'static> MatchedMessage for pml::Message<H> {
    fn status(&self) -> Status {
        self.status()
    }

    fn receive(self: Box<Self>, worker: &AnyWorker, data: &Data) -> Transfer {
        with_buffer!(worker, data, buffer => {
            Transfer::boxed(Direction::Receive, self.irecv(buffer))
        })
    }
}

impl AnyWorker {
    pub(crate) fn new(worker: Worker, threaded: bool) -> Result<Self> {
        let classifier = Classifier::new(worker.device_memory().cloned());
        let kind =
            if threaded { Kind::Shared(worker.into_handle()?) } else { Kind::Exclusive(worker) };
        Ok(Self { kind, classifier })
    }

    fn exclusive(&self) -> Option<&Worker> {
        if let Kind::Exclusive(worker) = &self.kind { Some(worker) } else { None }
    }

    pub(crate) fn send(&self, dest: Dest, data: &Data) -> pml::Result<()> {
        with_buffer!(self, data, identity, buffer => {
            with_worker!(&self.kind, it => it.send(dest, &buffer))
        })
    }

    pub(crate) fn recv(&self, from: Pattern, data: &Data) -> pml::Result<Status> {
        with_buffer!(self, data, identity, mut buffer => {
            with_worker!(&self.kind, it => it.recv(from, &mut buffer))
        })
    }

    pub(crate) fn send_recv(
        &self,
        dest: Dest,
        out: &Data,
        from: Pattern,
        into: &Data,
    ) -> pml::Result<Status> {
        with_buffer!(self, out, identity, out => with_buffer!(self, into, identity, mut into => {
            with_worker!(&self.kind, it => it.send_recv(dest, &out, from, &mut into))
        }))
    }

    pub(crate) fn isend(&'static self, dest: Dest, data: &Data) -> Transfer {
        match (self.exclusive(), data.as_raw()) {
            (Some(worker), Some(raw)) => {
                Transfer::Direct(Direction::Send, own_frame(|| worker.isend(dest, raw)))
            }
            _ => with_buffer!(self, data, buffer => {
                with_worker!(&self.kind, it => Transfer::boxed(Direction::Send, it.isend(dest, buffer)))
            }),
        }
    }

    /// Starts sending a copy of `data`, which is free again at once.
    pub(crate) fn isend_copy(&'static self, dest: Dest, data: &Data) -> Result<Transfer> {
        let mut bytes = zeroed(data.len())?;
        self.packer(data).read(0, &mut bytes)?;
        Ok(with_worker!(&self.kind, it => Transfer::boxed(Direction::Send, it.isend(dest, bytes))))
    }

    /// A `from` of `None` is `MPI_PROC_NULL`.
    pub(crate) fn irecv(&'static self, from: Option<Pattern>, data: &Data) -> Transfer {
        let Some(from) = from else { return Transfer::Null };
        match (self.exclusive(), data.as_raw()) {
            (Some(worker), Some(raw)) => {
                Transfer::Direct(Direction::Receive, own_frame(|| worker.irecv(from, raw)))
            }
            _ => with_buffer!(self, data, buffer => {
                with_worker!(&self.kind, it => Transfer::boxed(Direction::Receive, it.irecv(from, buffer)))
            }),
        }
    }

    pub(crate) fn probe(&self, from: Pattern, until: Deadline) -> Result<Option<Status>> {
        unless_timed_out(with_worker!(&self.kind, it => it.probe(from, until)))
    }

    pub(crate) fn mprobe(
        &'static self,
        from: Pattern,
        until: Deadline,
    ) -> Result<Option<Box<dyn MatchedMessage>>> {
        unless_timed_out(
            with_worker!(&self.kind, it => it.mprobe(from, until).map(|it| Box::new(it) as _)),
        )
    }

    /// Moves messages along without waiting.
    pub(crate) fn progress(&self) {
        with_worker!(&self.kind, it => it.progress());
    }

    /// How many operations have ended so far.
    pub(crate) fn completions(&self) -> Result<u64> {
        Ok(with_worker!(&self.kind, it => it.completions())?)
    }

    /// Makes progress until more than `count` have.
    pub(crate) fn wait_for_completions(&self, count: u64) -> Result<()> {
        Ok(with_worker!(&self.kind, it => it.wait_for_completions(count, Deadline::Never))?)
    }

    /// Makes progress until `is_done`, which can change only when an operation ends. Gives up, and
    /// says so, if none ends by what `until` then gives.
    pub(crate) fn progress_until(
        &self,
        until: impl Fn() -> Deadline,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<bool> {
        loop {
            let seen = self.completions()?;
            if is_done() {
                return Ok(true);
            }
            let waited = with_worker!(&self.kind, it => it.wait_for_completions(seen, until()));
            if unless_timed_out(waited)?.is_none() {
                return Ok(false);
            }
        }
    }

    /// Ends an operation that does nothing, so that threads that wait for any look again.
    pub(crate) fn wake(&self) -> Result<()> {
        struct Nothing;
        impl Task for Nothing {
            fn advance(&mut self, _: &mut Port<'_>) -> Poll<()> {
                Poll::Ready(())
            }
        }
        with_worker!(&self.kind, it => {
            let request = Request::spawn(it, Context::default(), Box::new(Nothing));
            Ok(request.and_then(Request::wait).map(drop).map_err(pml::Error::from)?)
        })
    }

    /// Waits until every message that has been sent has reached its receiver's queues.
    pub(crate) fn flush(&self) -> Result<()> {
        Ok(with_worker!(&self.kind, it => it.flush())?)
    }

    /// Returns once every rank has called it or has ended. It uses no communicator, so no earlier
    /// failure affects it.
    pub(crate) fn barrier(&self) -> Result<()> {
        with_worker!(&self.kind, it => it.barrier()).map_err(|error| match error {
            pml::Error::Aborted { rank, .. } => error!(MPI_ERR_PROC_ABORTED, "lost {rank}"),
            error => error.into(),
        })
    }

    pub(crate) fn has_device_memory(&self) -> bool {
        with_worker!(&self.kind, it => it.device_memory().is_some())
    }

    pub(crate) fn snapshot(&self) -> Result<pml::Snapshot> {
        Ok(with_worker!(&self.kind, it => it.snapshot())?)
    }

    pub(crate) fn settings(&self) -> Result<Vec<pml::Setting>> {
        Ok(with_worker!(&self.kind, it => it.settings())?)
    }

    pub(crate) fn abort(&self, status: i32) -> ! {
        with_worker!(&self.kind, it => it.abort(status, ""))
    }

    pub(crate) fn close(self) -> Result<()> {
        Ok(with_worker!(self.kind, it => it.close())?)
    }

    /// `pml`'s convertor for `data`.
    pub(crate) fn packer(&self, data: &Data) -> RawShape {
        // SAFETY: whoever made `data` keeps its memory valid, as for a contiguous message.
        unsafe { RawShape::new(data.shape().clone(), &self.classifier) }
    }
}

fn unless_timed_out<T>(outcome: pml::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(pml::Error::TimedOut) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// A vector of zeros. The program chose its length, so running out of memory is an error.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let too_much = |()| Error::out_of_memory(len.saturating_mul(size_of::<T>()));
    bytemuck::try_zeroed_vec(len).map_err(too_much)
}
