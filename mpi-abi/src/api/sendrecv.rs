//! Sending and receiving in one call.

use pml::{Dest, Pattern};

use crate::abi::*;
use crate::comm::CommRef;
use crate::datatype::{Buffer, Data};
use crate::error::Result;
use crate::mode::Mode;
use crate::pointer::Ptr;
use crate::request::RequestSlot;
use crate::runtime;
use crate::transfer::Transfer;
use crate::worker::{AnyWorker, with_worker};

/// The checked envelopes of both halves.
struct Exchange {
    worker: &'static AnyWorker,
    comm: CommRef,
    dest: Option<Dest>,
    from: Option<Pattern>,
}

impl Exchange {
    #[inline]
    fn new(
        dest: c_int,
        sendtag: c_int,
        source: c_int,
        recvtag: c_int,
        comm: MPI_Comm,
    ) -> Result<Self> {
        let (worker, comm) = runtime::enter(comm)?;
        Ok(Self {
            worker,
            dest: comm.dest(dest, sendtag)?,
            from: comm.pattern(source, recvtag)?,
            comm,
        })
    }

    fn start_replacing(&self, data: &Data) -> Result<Transfer> {
        let send = self.dest.map(|dest| self.worker.isend_copy(dest, data)).transpose()?;
        Ok(Transfer::pair(send.unwrap_or(Transfer::Null), self.worker.irecv(self.from, data)))
    }
}

pub(crate) fn sendrecv(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    dest: c_int,
    sendtag: c_int,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    source: c_int,
    recvtag: c_int,
    comm: MPI_Comm,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let Exchange { worker, comm, dest, from } =
        Exchange::new(dest, sendtag, source, recvtag, comm)?;
    let outgoing = Buffer::new(sendbuf, sendcount, sendtype);
    let incoming = Buffer::new(recvbuf, recvcount, recvtype);
    if let (Some(dest), Some(from), Some(outgoing), Some(mut incoming)) =
        (dest, from, outgoing.plain(), incoming.plain())
    {
        let outcome =
            with_worker!(&worker.kind, it => it.send_recv(dest, &outgoing, from, &mut incoming));
        return comm.report(outcome.map(Some), status);
    }
    let (outgoing, incoming) = (outgoing.data()?, incoming.data()?);
    let outcome = match (dest, from) {
        (Some(dest), Some(from)) => worker.send_recv(dest, &outgoing, from, &incoming).map(Some),
        (Some(dest), None) => worker.send(dest, &outgoing).map(|()| None),
        (None, from) => from.map(|from| worker.recv(from, &incoming)).transpose(),
    };
    comm.report(outcome, status)
}

pub(crate) fn isendrecv(
    sendbuf: Address,
    sendcount: impl Into<i64>,
    sendtype: MPI_Datatype,
    dest: c_int,
    sendtag: c_int,
    recvbuf: Address,
    recvcount: impl Into<i64>,
    recvtype: MPI_Datatype,
    source: c_int,
    recvtag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let Exchange { worker, comm, dest, from } =
        Exchange::new(dest, sendtag, source, recvtag, comm)?;
    let outgoing = Buffer::new(sendbuf, sendcount, sendtype).data()?;
    let incoming = Buffer::new(recvbuf, recvcount, recvtype).data()?;
    let slot = RequestSlot::new(request)?;
    let send = Mode::Standard.start((worker, &comm), dest, &outgoing)?;
    slot.put(comm, Transfer::pair(send, worker.irecv(from, &incoming)));
    Ok(())
}

pub(crate) fn sendrecv_replace(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    sendtag: c_int,
    source: c_int,
    recvtag: c_int,
    comm: MPI_Comm,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let exchange = Exchange::new(dest, sendtag, source, recvtag, comm)?;
    let transfer = exchange.start_replacing(&Buffer::new(buf, count, datatype).data()?)?;
    exchange.comm.report(transfer.wait(), status)
}

pub(crate) fn isendrecv_replace(
    buf: Address,
    count: impl Into<i64>,
    datatype: MPI_Datatype,
    dest: c_int,
    sendtag: c_int,
    source: c_int,
    recvtag: c_int,
    comm: MPI_Comm,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (exchange, slot) =
        (Exchange::new(dest, sendtag, source, recvtag, comm)?, RequestSlot::new(request)?);
    let transfer = exchange.start_replacing(&Buffer::new(buf, count, datatype).data()?)?;
    slot.put(exchange.comm, transfer);
    Ok(())
}
