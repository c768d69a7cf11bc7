//! Sending.

use crate::abi::*;
use crate::datatype::Buffer;
use crate::error::Result;
use crate::mode::Mode;
use crate::pointer::Ptr;
use crate::request::{RequestSlot, SENT};
use crate::runtime;
use crate::token::Token;
use crate::worker::with_worker;

pub(crate) use self::{isend as irsend, send as rsend};

#[inline(always)]
pub(crate) fn send(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    let count = count.into();
    if let Some((worker, comm)) = runtime::direct(comm)
        && let Some(bytes) = Buffer::new(buf, count, datatype).plain()
        && let Some(dest) = comm.member_dest(dest, tag)
    {
        return Ok(with_worker!(&worker.kind, it => it.send(dest, &bytes))?);
    }
    send_in_mode(Mode::Standard, Buffer::new(buf, count, datatype), dest, tag, comm)
}

#[inline(always)]
pub(crate) fn isend(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let count = count.into();
    if let Some((worker, comm)) = runtime::direct(comm)
        && let Some(bytes) = Buffer::new(buf, count, datatype).plain()
        && let Some(dest) = comm.member_dest(dest, tag)
        && let Some(handle) = request.optional()
    {
        handle.set(Token::send(worker, comm, dest, bytes)?.map_or(SENT, Token::handle));
        return Ok(());
    }
    isend_in_mode(Mode::Standard, Buffer::new(buf, count, datatype), dest, tag, comm, request)
}

pub(crate) fn ssend(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    send_in_mode(Mode::Synchronous, Buffer::new(buf, count, datatype), dest, tag, comm)
}

pub(crate) fn issend(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    isend_in_mode(Mode::Synchronous, Buffer::new(buf, count, datatype), dest, tag, comm, request)
}

pub(crate) fn bsend(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
) -> Result<()> {
    send_in_mode(Mode::Buffered, Buffer::new(buf, count, datatype), dest, tag, comm)
}

pub(crate) fn ibsend(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    isend_in_mode(Mode::Buffered, Buffer::new(buf, count, datatype), dest, tag, comm, request)
}

#[inline(never)]
fn send_in_mode(mode: Mode, buffer: Buffer, dest: c_int, tag: c_int, comm: MPI_Comm) -> Result<()> {
    let (worker, comm) = runtime::enter(comm)?;
    mode.send((worker, &comm), comm.dest(dest, tag)?, &buffer.data()?)
}

#[inline(never)]
fn isend_in_mode(
    mode: Mode,
    buffer: Buffer,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (worker, comm) = runtime::enter(comm)?;
    let (dest, data, slot) = (comm.dest(dest, tag)?, buffer.data()?, RequestSlot::new(request)?);
    let transfer = mode.start((worker, &comm), dest, &data)?;
    slot.put(comm, transfer);
    Ok(())
}
