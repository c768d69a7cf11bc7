//! The buffers of buffered sends.

use crate::abi::*;
use crate::buffered::{Attachment, PROCESS};
use crate::comm::CommRef;
use crate::error::Result;
use crate::pointer::Ptr;
use crate::request::RequestSlot;
use crate::runtime;

fn detach(attachment: &Attachment, buffer: Address, size: Ptr<impl Count>) -> Result<()> {
    let (buffer, size) = (buffer.cast().cell()?, size.cell()?);
    let (address, len) = attachment.detach(&runtime::get()?.worker)?;
    buffer.set(address);
    size.set(Count::or_undefined(Some(len)));
    Ok(())
}

fn start_flush(attachment: &Attachment, comm: CommRef, request: Ptr<MPI_Request>) -> Result<()> {
    RequestSlot::new(request).map(|slot| slot.put_activity(comm, Box::new(attachment.flush())))
}

pub(crate) fn buffer_attach(buffer: Address, size: impl Count) -> Result<()> {
    runtime::get().and_then(|_| PROCESS.attach(buffer, size.into()))
}

pub(crate) fn buffer_detach(buffer: Address, size: Ptr<impl Count>) -> Result<()> {
    detach(&PROCESS, buffer, size)
}

pub(crate) fn buffer_flush() -> Result<()> {
    PROCESS.flush().wait(&runtime::get()?.worker)
}

pub(crate) fn buffer_iflush(request: Ptr<MPI_Request>) -> Result<()> {
    start_flush(&PROCESS, runtime::comm(MPI_COMM_SELF)?, request)
}

pub(crate) fn comm_attach_buffer(comm: MPI_Comm, buffer: Address, size: impl Count) -> Result<()> {
    runtime::comm(comm)?.buffer.attach(buffer, size.into())
}

pub(crate) fn comm_detach_buffer(
    comm: MPI_Comm,
    buffer: Address,
    size: Ptr<impl Count>,
) -> Result<()> {
    detach(&runtime::comm(comm)?.buffer, buffer, size)
}

pub(crate) fn comm_flush_buffer(comm: MPI_Comm) -> Result<()> {
    let (worker, comm) = runtime::enter(comm)?;
    comm.buffer.flush().wait(worker)
}

pub(crate) fn comm_iflush_buffer(comm: MPI_Comm, request: Ptr<MPI_Request>) -> Result<()> {
    let comm = runtime::comm(comm)?;
    start_flush(&comm.buffer, comm.clone(), request)
}
