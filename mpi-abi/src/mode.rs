//! The modes of a send.

use pml::Dest;

use crate::abi::*;
use crate::buffered::{PROCESS, SendBuffer};
use crate::comm::Comm;
use crate::datatype::Data;
use crate::error::{Result, error};
use crate::transfer::Transfer;
use crate::worker::AnyWorker;

/// A ready send is a standard one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

fn buffer_for(comm: &Comm) -> Result<SendBuffer> {
    let buffer = comm.buffer.get().or_else(|| PROCESS.get());
    buffer.ok_or_else(|| error!(MPI_ERR_BUFFER, "no buffer is attached for buffered sends"))
}

impl Mode {
    /// A `dest` of `None` is `MPI_PROC_NULL`.
    pub(crate) fn send(
        self,
        (worker, comm): (&'static AnyWorker, &Comm),
        dest: Option<Dest>,
        data: &Data,
    ) -> Result<()> {
        let Some(dest) = dest else { return Ok(()) };
        match self {
            Self::Standard => Ok(worker.send(dest, data)?),
            Self::Synchronous => Ok(worker.send(dest.synchronous(), data)?),
            Self::Buffered => buffer_for(comm)?.send(worker, dest, data).map(drop),
        }
    }

    pub(crate) fn start(
        self,
        (worker, comm): (&'static AnyWorker, &Comm),
        dest: Option<Dest>,
        data: &Data,
    ) -> Result<Transfer> {
        let Some(dest) = dest else { return Ok(Transfer::Null) };
        match self {
            Self::Standard => Ok(worker.isend(dest, data)),
            Self::Synchronous => Ok(worker.isend(dest.synchronous(), data)),
            Self::Buffered => buffer_for(comm)?.start(worker, dest, data),
        }
    }
}
