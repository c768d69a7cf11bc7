//! The modes of a send, and the buffer that buffered sends use.

use std::sync::Mutex;

use pml::Dest;

use crate::abi::*;
use crate::background::Background;
use crate::datatype::Data;
use crate::error::{Result, ensure};
use crate::threads::lock;
use crate::transfer::Transfer;
use crate::worker::{AnyWorker, zeroed};

/// A ready send is a standard one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

impl Mode {
    /// A `dest` of `None` is `MPI_PROC_NULL`.
    pub(crate) fn send(
        self,
        worker: &'static AnyWorker,
        dest: Option<Dest>,
        data: &Data,
    ) -> Result<()> {
        let Some(dest) = dest else { return Ok(()) };
        let dest = match self {
            Self::Standard => dest,
            Self::Synchronous => dest.synchronous(),
            Self::Buffered => match &mut *lock(&ATTACHED) {
                Some(Attached::Automatic(sends)) => {
                    return worker.isend_copy(dest, data).map(|send| sends.push(send));
                }
                _ => dest.buffered(),
            },
        };
        Ok(worker.send(dest, data)?)
    }

    pub(crate) fn start(
        self,
        worker: &'static AnyWorker,
        dest: Option<Dest>,
        data: &Data,
    ) -> Result<Transfer> {
        match (self, dest) {
            (Self::Standard, Some(dest)) => Ok(worker.isend(dest, data)),
            (Self::Synchronous, Some(dest)) => Ok(worker.isend(dest.synchronous(), data)),
            // A buffered send, or one to `MPI_PROC_NULL`, has nothing to wait for.
            _ => self.send(worker, dest, data).map(|()| Transfer::Null),
        }
    }
}

static ATTACHED: Mutex<Option<Attached>> = Mutex::new(None);

/// What `MPI_Buffer_attach` was given.
pub(crate) enum Attached {
    /// The program's buffer, which is kept only to be given back. `pml` has one of that length.
    Fixed(Address, usize),
    /// Each message has a copy of its own.
    Automatic(Background),
}

impl Attached {
    pub(crate) fn attach(worker: &AnyWorker, buffer: Address, size: i64) -> Result<()> {
        let mut attached = lock(&ATTACHED);
        ensure!(attached.is_none(), MPI_ERR_BUFFER, "a buffer is attached already");
        if buffer == MPI_BUFFER_AUTOMATIC {
            *attached = Some(Self::Automatic(Background::default()));
            return Ok(());
        }
        ensure!(size >= 0, MPI_ERR_ARG, "a buffer cannot have {size} bytes");
        ensure!(size == 0 || buffer != MPI_BOTTOM, MPI_ERR_BUFFER, "the buffer is null");
        let taken = worker.attach_buffer(zeroed(size as usize)?);
        ensure!(taken, MPI_ERR_BUFFER, "the last buffer is still being detached");
        *attached = Some(Self::Fixed(buffer, size as usize));
        Ok(())
    }

    /// Leaves buffered messages to the worker's close, and gives the first error of any so far.
    pub(crate) fn finalize() -> Result<()> {
        let attached = lock(&ATTACHED).take();
        if let Some(Self::Automatic(sends)) = attached { sends.finish_matched() } else { Ok(()) }
    }

    /// Waits until the buffered messages have left, and returns what was attached.
    pub(crate) fn detach(worker: &AnyWorker) -> Result<(Address, usize)> {
        let attached = lock(&ATTACHED).take();
        match attached {
            Some(Self::Fixed(buffer, size)) => worker.detach_buffer().map(|()| (buffer, size)),
            Some(Self::Automatic(sends)) => sends.finish().map(|()| (MPI_BUFFER_AUTOMATIC, 0)),
            None => Ok((Address(0), 0)),
        }
    }
}
