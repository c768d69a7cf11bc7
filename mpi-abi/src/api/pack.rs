//! Packing messages into a program's buffer, as they are in memory or in external32.

use pml::RawShape;

use crate::abi::*;
use crate::datatype::{Buffer, Datatype, non_negative, too_large};
use crate::error::{Result, ensure};
use crate::pack::{Conversion, copy};
use crate::pointer::Ptr;
use crate::runtime;

/// A program's buffer of packed bytes, and its position in them.
struct Packed<N> {
    address: Address,
    size: N,
    position: Ptr<N>,
}

impl<N: Count> Packed<N> {
    /// Has `work` use the next `len` bytes, and then moves the position past them.
    fn with_next(self, len: usize, work: impl FnOnce(&RawShape) -> Result<()>) -> Result<()> {
        let (size, position) = (non_negative(self.size)?, self.position.get()?.into());
        let is_inside = (0..=size as i64).contains(&position);
        ensure!(is_inside, MPI_ERR_ARG, "position {position} is outside a buffer of {size} bytes");
        let left = size - position as usize;
        ensure!(
            len <= left,
            MPI_ERR_TRUNCATE,
            "the data has {len} bytes, but only {left} are left"
        );
        let bytes = Datatype::find(MPI_BYTE)?.elements(self.address, position, len as i64)?;
        work(&runtime::get()?.worker.packer(&bytes))?;
        self.position.set(Count::or_undefined(Some(position as usize + len)))
    }
}

/// Has `work` move a message to or from as many packed bytes as it has.
fn native(
    message: Buffer,
    packed: Packed<impl Count>,
    comm: MPI_Comm,
    work: impl FnOnce(&RawShape, &RawShape) -> Result<()>,
) -> Result<()> {
    let (worker, _) = runtime::enter(comm)?;
    let data = message.data()?;
    packed.with_next(data.len(), |bytes| work(&worker.packer(&data), bytes))
}

pub(crate) fn pack<N: Count>(
    inbuf: Address,
    count: N,
    datatype: MPI_Datatype,
    address: Address,
    size: N,
    position: Ptr<N>,
    comm: MPI_Comm,
) -> Result<()> {
    native(Buffer::new(inbuf, count, datatype), Packed { address, size, position }, comm, copy)
}

pub(crate) fn unpack<N: Count>(
    address: Address,
    size: N,
    position: Ptr<N>,
    outbuf: Address,
    count: N,
    datatype: MPI_Datatype,
    comm: MPI_Comm,
) -> Result<()> {
    let message = Buffer::new(outbuf, count, datatype);
    native(message, Packed { address, size, position }, comm, |data, bytes| copy(bytes, data))
}

pub(crate) fn pack_size(
    count: impl Count,
    datatype: MPI_Datatype,
    comm: MPI_Comm,
    size: Ptr<impl Count>,
) -> Result<()> {
    runtime::comm(comm)?;
    let len = Datatype::find(datatype)?.layout().size().checked_mul(non_negative(count)?);
    size.set(Count::or_undefined(len))
}

/// The bytes that `count` elements take in `datarep`, which has to be external32.
fn external_len(datarep: Ptr<u8>, count: i64, datatype: &Datatype) -> Result<usize> {
    let datarep = String::from_utf8_lossy(datarep.read_text()?);
    let is_known = datarep == "external32";
    ensure!(is_known, MPI_ERR_UNSUPPORTED_DATAREP, "only external32 is known, not {datarep:?}");
    let len = datatype.definition().external_size.checked_mul(non_negative(count)?);
    len.filter(|&len| isize::try_from(len).is_ok()).ok_or_else(too_large)
}

fn external(
    conversion: Conversion,
    datarep: Ptr<u8>,
    message: Buffer,
    packed: Packed<MPI_Aint>,
) -> Result<()> {
    let (worker, datatype) = (&runtime::get()?.worker, Datatype::committed(message.datatype)?);
    let len = external_len(datarep, message.count, &datatype)?;
    let data = worker.packer(&message.data()?);
    let signature = datatype.definition().signature.repeated(message.count as usize)?;
    packed.with_next(len, |bytes| match conversion {
        Conversion::Encode => conversion.run(&signature, &data, bytes),
        Conversion::Decode => conversion.run(&signature, bytes, &data),
    })
}

pub(crate) fn pack_external(
    datarep: Ptr<u8>,
    inbuf: Address,
    count: impl Count,
    datatype: MPI_Datatype,
    address: Address,
    size: MPI_Aint,
    position: Ptr<MPI_Aint>,
) -> Result<()> {
    let message = Buffer::new(inbuf, count, datatype);
    external(Conversion::Encode, datarep, message, Packed { address, size, position })
}

pub(crate) fn unpack_external(
    datarep: Ptr<u8>,
    address: Address,
    size: MPI_Aint,
    position: Ptr<MPI_Aint>,
    outbuf: Address,
    count: impl Count,
    datatype: MPI_Datatype,
) -> Result<()> {
    let message = Buffer::new(outbuf, count, datatype);
    external(Conversion::Decode, datarep, message, Packed { address, size, position })
}

pub(crate) fn pack_external_size(
    datarep: Ptr<u8>,
    count: impl Count,
    datatype: MPI_Datatype,
    size: Ptr<MPI_Aint>,
) -> Result<()> {
    size.set(external_len(datarep, count.into(), &Datatype::find(datatype)?)? as MPI_Aint)
}
