//! Receiving and probing.

use pml::Deadline;

use crate::abi::*;
use crate::comm::CommRef;
use crate::datatype::Buffer;
use crate::error::{Result, error};
use crate::object::{Object, Vacant, pooled};
use crate::pointer::Ptr;
use crate::request::RequestSlot;
use crate::runtime;
use crate::token::Token;
use crate::transfer::Transfer;
use crate::worker::MatchedMessage;

#[inline(always)]
pub(crate) fn recv(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let count = count.into();
    if let Some((worker, comm)) = runtime::direct(comm)
        && let Some(bytes) = Buffer::new(buf, count, datatype).plain()
        && let Some(from) = comm.member_pattern(source, tag)
    {
        return Token::receive(worker, comm, from, bytes)?.wait(worker, status);
    }
    recv_any_type(Buffer::new(buf, count, datatype), source, tag, comm, status)
}

#[inline(never)]
fn recv_any_type(
    buffer: Buffer,
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let (worker, comm) = runtime::enter(comm)?;
    let (from, data) = (comm.pattern(source, tag)?, buffer.data()?);
    comm.report(from.map(|from| worker.recv(from, &data)).transpose(), status)
}

#[inline(always)]
pub(crate) fn irecv(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let count = count.into();
    if let Some((worker, comm)) = runtime::direct(comm)
        && let Some(bytes) = Buffer::new(buf, count, datatype).plain()
        && let Some(from) = comm.member_pattern(source, tag)
        && let Some(handle) = request.optional()
    {
        handle.set(Token::receive(worker, comm, from, bytes)?.handle());
        return Ok(());
    }
    irecv_any_type(Buffer::new(buf, count, datatype), source, tag, comm, request)
}

#[inline(never)]
fn irecv_any_type(
    buffer: Buffer,
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (worker, comm) = runtime::enter(comm)?;
    let (from, data, slot) =
        (comm.pattern(source, tag)?, buffer.data()?, RequestSlot::new(request)?);
    slot.put(comm, worker.irecv(from, &data));
    Ok(())
}

pub(crate) fn probe(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    probe_until(source, tag, comm, Deadline::Never, status).map(drop)
}

pub(crate) fn iprobe(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    flag.cell()?.set(probe_until(source, tag, comm, Deadline::Now, status)?.into());
    Ok(())
}

fn probe_until(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    until: Deadline,
    status: Ptr<MPI_Status>,
) -> Result<bool> {
    let (worker, comm) = runtime::enter(comm)?;
    let found =
        match comm.pattern(source, tag)?.map(|from| worker.probe(from, until)).transpose()? {
            Some(None) => return Ok(false),
            found => found.flatten(),
        };
    comm.report(Ok(found), status).map(|()| true)
}

/// What an `MPI_Message` stands for.
struct Message {
    matched: Box<dyn MatchedMessage>,
    comm: CommRef,
}

pooled!(Message);

pub(crate) fn mprobe(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    message: Ptr<MPI_Message>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    matched_probe(source, tag, comm, Deadline::Never, message, status).map(drop)
}

pub(crate) fn improbe(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    flag: Ptr<c_int>,
    message: Ptr<MPI_Message>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    flag.cell()?.set(matched_probe(source, tag, comm, Deadline::Now, message, status)?.into());
    Ok(())
}

fn matched_probe(
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    until: Deadline,
    message: Ptr<MPI_Message>,
    status: Ptr<MPI_Status>,
) -> Result<bool> {
    let ((worker, comm), handle) = (runtime::enter(comm)?, message.cell()?);
    let Some(from) = comm.pattern(source, tag)? else {
        handle.set(MPI_MESSAGE_NO_PROC);
        return comm.report(Ok(None), status).map(|()| true);
    };
    let slot = Vacant::new()?;
    let Some(matched) = worker.mprobe(from, until)? else { return Ok(false) };
    comm.report(Ok(Some(matched.status())), status)?;
    handle.set(MPI_Message(slot.fill(Message { matched, comm }).handle()));
    Ok(true)
}

pub(crate) fn mrecv(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    message: Ptr<MPI_Message>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let (comm, transfer) = receive_matched(Buffer::new(buf, count, datatype), message)?;
    comm.report(transfer.wait(), status)
}

pub(crate) fn imrecv(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    message: Ptr<MPI_Message>,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let slot = RequestSlot::new(request)?;
    let (comm, transfer) = receive_matched(Buffer::new(buf, count, datatype), message)?;
    slot.put(comm, transfer);
    Ok(())
}

/// After a bad argument the message can still be received.
fn receive_matched(buffer: Buffer, message: Ptr<MPI_Message>) -> Result<(CommRef, Transfer)> {
    let (runtime, handle) = (runtime::get()?, message.cell()?);
    if handle.get() == MPI_MESSAGE_NO_PROC {
        handle.set(MPI_MESSAGE_NULL);
        return Ok((runtime.comm(MPI_COMM_SELF)?, Transfer::Null));
    }
    let invalid = || error!(MPI_ERR_REQUEST, "{:#x} is not a message", handle.get().0);
    let message = Object::<Message>::find(handle.get().0).ok_or_else(invalid)?;
    let data = buffer.data().map_err(|error| error.with_handler(message.comm.handler()))?;
    handle.set(MPI_MESSAGE_NULL);
    // SAFETY: the handle is gone.
    let Message { matched, comm } = unsafe { message.remove() };
    Ok((comm, matched.receive(&runtime.worker, &data)))
}
