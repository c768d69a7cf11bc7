//! Buffered sends. Each is a send of a copy, and what the program attaches only limits their bytes.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use pml::{Context, Deadline, Dest};

use crate::abi::*;
use crate::activity::Activity;
use crate::background;
use crate::datatype::Data;
use crate::error::{Result, ensure, error};
use crate::threads::lock;
use crate::transfer::{Direction, Operation, Outcome, Transfer};
use crate::worker::AnyWorker;

/// A send that finds no space waits for it, unless no operation ends for this long.
const SPACE_TIMEOUT: Duration = Duration::from_secs(1);

/// Messages mostly leave in order, so it waits this long for the oldest before it looks at them
/// all.
const SWEEP_DELAY: Duration = Duration::from_micros(100);

/// Programs count on a message of up to this length leaving without waiting for its receive. One
/// that can be cancelled is expedited once that is no longer so, or when a flush waits for it.
const SHORT: usize = 64 << 10;

/// The place for one attached buffer: that of the process, or of a communicator.
#[derive(Default)]
pub(crate) struct Attachment(Mutex<Option<SendBuffer>>);

pub(crate) static PROCESS: Attachment = Attachment(Mutex::new(None));

#[derive(Clone)]
pub(crate) struct SendBuffer(Arc<Shared>);

struct Shared {
    /// As the program gave them. It may be `MPI_BUFFER_AUTOMATIC`, which has no limit.
    address: Address,
    size: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// The messages that have not been seen to leave, each with its length, by their numbers.
    sends: BTreeMap<u64, (Transfer, usize)>,
    next: u64,
    used: usize,
    /// How many were left after the last sweep. The next comes at twice that number.
    unfinished: usize,
    first_error: Option<pml::Error>,
}

// SAFETY: threads share the library only when every transfer is on a `pml::Handle`.
unsafe impl Send for Queue {}

impl Queue {
    fn take(&mut self, number: u64) -> Option<Transfer> {
        let (transfer, len) = self.sends.remove(&number)?;
        self.used -= len;
        Some(transfer)
    }

    fn end(&mut self, number: u64) {
        if let Some(Err(error)) = self.take(number).map(Transfer::wait) {
            self.first_error.get_or_insert(error);
        }
    }

    /// Ends the oldest messages for as long as they have left, and now and then any others.
    fn reap(&mut self) {
        while let Some((&number, _)) = self.sends.first_key_value().filter(|it| it.1.0.is_over()) {
            self.end(number);
        }
        if self.sends.len() > 2 * self.unfinished {
            self.sweep();
        }
    }

    fn sweep(&mut self) {
        let over = self.sends.iter().filter(|(_, (transfer, _))| transfer.is_over());
        Vec::from_iter(over.map(|(&number, _)| number)).into_iter().for_each(|it| self.end(it));
        self.unfinished = self.sends.len();
    }

    fn expedite(&self, numbers: impl RangeBounds<u64>) {
        let short = self.sends.range(numbers).filter(|(_, (_, len))| *len <= SHORT);
        short.for_each(|(_, (transfer, _))| transfer.expedite());
    }
}

impl Attachment {
    pub(crate) fn get(&self) -> Option<SendBuffer> {
        lock(&self.0).clone()
    }

    pub(crate) fn attach(&self, address: Address, size: i64) -> Result<()> {
        let size = if address == MPI_BUFFER_AUTOMATIC { 0 } else { size };
        ensure!(size >= 0, MPI_ERR_ARG, "a buffer cannot have {size} bytes");
        ensure!(size == 0 || address != MPI_BOTTOM, MPI_ERR_BUFFER, "the buffer is null");
        let mut attached = lock(&self.0);
        ensure!(attached.is_none(), MPI_ERR_BUFFER, "a buffer is attached already");
        let shared = Shared { address, size: size as usize, queue: Mutex::default() };
        *attached = Some(SendBuffer(Arc::new(shared)));
        Ok(())
    }

    /// What waits for the messages that are in the buffer now.
    pub(crate) fn flush(&self) -> Flush {
        Flush::of(self.get())
    }

    /// Waits until the messages have left, and returns what was attached.
    pub(crate) fn detach(&self, worker: &AnyWorker) -> Result<(Address, usize)> {
        let buffer = lock(&self.0).take();
        let attached = buffer.as_ref().map_or((Address(0), 0), |it| (it.0.address, it.0.size));
        Flush::of(buffer).wait(worker).map(|()| attached)
    }

    /// Detaches it without waiting. The messages go on as those of freed requests in `context` do.
    pub(crate) fn abandon(&self, context: Context) -> Result<()> {
        let Some(SendBuffer(shared)) = lock(&self.0).take() else { return Ok(()) };
        let Queue { sends, first_error, .. } = std::mem::take(&mut *lock(&shared.queue));
        sends.into_values().for_each(|(transfer, _)| background::push(transfer, context));
        first_error.map_or(Ok(()), |error| Err(error.into()))
    }
}

impl SendBuffer {
    /// Takes `len` bytes of space, waiting for them if need be.
    fn reserve(&self, worker: &AnyWorker, len: usize) -> Result<()> {
        let Shared { address, size, ref queue } = *self.0;
        let limit = if address == MPI_BUFFER_AUTOMATIC { usize::MAX } else { size };
        let try_reserve = |may_sweep| {
            let queue = &mut *lock(queue);
            queue.reap();
            if may_sweep && len > limit - queue.used {
                queue.sweep();
            }
            let fits = len <= limit - queue.used;
            queue.used += if fits { len } else { 0 };
            fits
        };
        let wait = |timeout: Duration, may_sweep| {
            worker.progress_until(|| timeout.into(), || try_reserve(may_sweep))
        };
        if len <= limit && (wait(SWEEP_DELAY, false)? || wait(SPACE_TIMEOUT, true)?) {
            return Ok(());
        }
        let free = limit - lock(queue).used;
        Err(error!(
            MPI_ERR_BUFFER,
            "the message has {len} bytes, and the attached buffer {free} free"
        ))
    }

    /// Starts sending a copy of `data`, and gives its number.
    pub(crate) fn send(&self, worker: &'static AnyWorker, dest: Dest, data: &Data) -> Result<u64> {
        self.reserve(worker, data.len())?;
        let transfer =
            worker.isend_copy(dest, data).and_then(|transfer| match transfer.outcome() {
                Some(Err(error)) => Err(error.into()),
                _ => Ok(transfer),
            });
        let queue = &mut *lock(&self.0.queue);
        let transfer = transfer.inspect_err(|_| queue.used -= data.len())?;
        queue.next += 1;
        queue.sends.insert(queue.next, (transfer, data.len()));
        Ok(queue.next)
    }

    /// The same for a send with a request. That can cancel it until a receive matches it, so the
    /// message stays here until then.
    pub(crate) fn start(
        self,
        worker: &'static AnyWorker,
        dest: Dest,
        data: &Data,
    ) -> Result<Transfer> {
        let number = self.send(worker, dest.synchronous(), data)?;
        let send = BufferedSend { buffer: self, number, retracted: OnceLock::new() };
        Ok(Transfer::boxed(Direction::Send, send))
    }
}

/// A buffered send as its request sees it: over at once, unless it has been asked back.
struct BufferedSend {
    buffer: SendBuffer,
    number: u64,
    retracted: OnceLock<Transfer>,
}

impl Operation for BufferedSend {
    fn wait_until(&self, until: Deadline) -> bool {
        self.retracted.get().is_none_or(|transfer| transfer.wait_until(until))
    }

    fn outcome(&self) -> Option<Outcome> {
        self.retracted.get().map_or(Some(Ok(None)), Transfer::outcome)
    }

    fn cancel(&self) {}

    fn retract(&self) {
        if let Some(transfer) = lock(&self.buffer.0.queue).take(self.number) {
            self.retracted.get_or_init(|| transfer).retract();
        }
    }

    fn wait(mut self: Box<Self>) -> Outcome {
        self.retracted.take().map_or(Ok(None), Transfer::wait)
    }
}

impl Drop for BufferedSend {
    fn drop(&mut self) {
        lock(&self.buffer.0.queue).expedite(self.number..=self.number);
    }
}

/// Waits for the messages that a buffer had at one time.
pub(crate) struct Flush(Option<(SendBuffer, u64)>);

impl Flush {
    fn of(buffer: Option<SendBuffer>) -> Self {
        Self(buffer.map(|buffer| {
            let queue = lock(&buffer.0.queue);
            queue.expedite(..);
            let newest = queue.next;
            drop(queue);
            (buffer, newest)
        }))
    }

    pub(crate) fn wait(self, worker: &AnyWorker) -> Result<()> {
        worker.progress_until(|| Deadline::Never, || self.is_over() == Some(true))?;
        self.outcome()
    }
}

impl Activity for Flush {
    fn is_over(&self) -> Option<bool> {
        Some(self.0.as_ref().is_none_or(|(buffer, newest)| {
            let queue = &mut *lock(&buffer.0.queue);
            queue.reap();
            queue.sends.range(..=newest).next().is_none()
        }))
    }

    fn outcome(&self) -> Result<()> {
        let error = self.0.as_ref().and_then(|(it, _)| lock(&it.0.queue).first_error.take());
        error.map_or(Ok(()), |error| Err(error.into()))
    }

    fn abandon(&self) -> Result<()> {
        Ok(())
    }
}
