//! Persistent requests.

use crate::abi::*;
use crate::datatype::Buffer;
use crate::error::{Result, error};
use crate::message::Persistent;
use crate::mode::Mode;
use crate::pointer::Ptr;
use crate::request::{Found, RequestSlot};
use crate::runtime;

pub(crate) use self::send_init as rsend_init;

pub(crate) fn send_init(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    send_init_in_mode(Mode::Standard, Buffer::new(buf, count, datatype), dest, tag, comm, request)
}

pub(crate) fn ssend_init(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    send_init_in_mode(
        Mode::Synchronous,
        Buffer::new(buf, count, datatype),
        dest,
        tag,
        comm,
        request,
    )
}

pub(crate) fn bsend_init(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    send_init_in_mode(Mode::Buffered, Buffer::new(buf, count, datatype), dest, tag, comm, request)
}

fn send_init_in_mode(
    mode: Mode,
    buffer: Buffer,
    dest: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (_, comm) = runtime::enter(comm)?;
    let operation = Persistent::Send(mode, comm.dest(dest, tag)?, buffer.data()?);
    RequestSlot::new(request).map(|slot| slot.put_persistent(comm, operation))
}

pub(crate) fn recv_init(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    source: c_int,
    tag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (_, comm) = runtime::enter(comm)?;
    let operation =
        Persistent::Receive(comm.pattern(source, tag)?, Buffer::new(buf, count, datatype).data()?);
    RequestSlot::new(request).map(|slot| slot.put_persistent(comm, operation))
}

pub(crate) fn start(request: Ptr<MPI_Request>) -> Result<()> {
    startall(1, request)
}

pub(crate) fn startall(count: c_int, requests: Ptr<MPI_Request>) -> Result<()> {
    let worker = &runtime::get()?.worker;
    requests.array(count)?.iter().try_for_each(|handle| match Found::new(handle.get())? {
        Found::Object(request) => request.start(worker),
        _ => Err(error!(MPI_ERR_REQUEST, "the request is not persistent")),
    })
}
