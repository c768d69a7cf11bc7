//! Info objects.

use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::info::{Hints, Info};
use crate::pointer::Ptr;

fn read_key<'call>(key: Ptr<u8>) -> Result<&'call [u8]> {
    let (key, most) = (key.read_text()?, MPI_MAX_INFO_KEY as usize - 1);
    let len = key.len();
    ensure!((1..=most).contains(&len), MPI_ERR_INFO_KEY, "a key has 1 to {most} bytes, not {len}");
    Ok(key)
}

/// The value of `key`, and through `flag` whether it has one.
fn look_up(info: MPI_Info, key: Ptr<u8>, flag: Ptr<c_int>) -> Result<Option<Vec<u8>>> {
    let key = read_key(key)?;
    let value = Info::with(info, |hints| hints.get(key).map(<[u8]>::to_vec))?;
    flag.set(value.is_some().into()).map(|()| value)
}

pub(crate) fn info_create(info: Ptr<MPI_Info>) -> Result<()> {
    Hints::new().give(info)
}

pub(crate) fn info_create_env(argc: c_int, argv: Ptr<Ptr<u8>>, info: Ptr<MPI_Info>) -> Result<()> {
    let arguments = argv.array(if argv.optional().is_some() { argc } else { 0 })?;
    let arguments = arguments.iter().map(|argument| Ok(argument.get().read_text()?.to_vec()));
    let mut hints = Hints::of_process(arguments.collect::<Result<Vec<_>>>()?.into_iter());
    for (key, value) in &Info::environment().0 {
        if hints.get(key).is_none() {
            hints.set(key, value);
        }
    }
    hints.give(info)
}

pub(crate) fn info_dup(info: MPI_Info, new: Ptr<MPI_Info>) -> Result<()> {
    Info::with(info, |hints| hints.clone())?.give(new)
}

pub(crate) fn info_free(info: Ptr<MPI_Info>) -> Result<()> {
    Info::free(info.get()?)?;
    info.set(MPI_INFO_NULL)
}

pub(crate) fn info_set(info: MPI_Info, key: Ptr<u8>, value: Ptr<u8>) -> Result<()> {
    let (key, value, most) = (read_key(key)?, value.read_text()?, MPI_MAX_INFO_VAL as usize);
    ensure!(value.len() <= most, MPI_ERR_INFO_VALUE, "the value is longer than {most} bytes");
    Info::with(info, |hints| hints.set(key, value))
}

pub(crate) fn info_delete(info: MPI_Info, key: Ptr<u8>) -> Result<()> {
    let key = read_key(key)?;
    let removed = Info::with(info, |hints| hints.0.extract_if(.., |it| it.0 == key).count())?;
    ensure!(removed > 0, MPI_ERR_INFO_NOKEY, "there is no key `{}`", String::from_utf8_lossy(key));
    Ok(())
}

pub(crate) fn info_get_string(
    info: MPI_Info,
    key: Ptr<u8>,
    room: Ptr<c_int>,
    value: Ptr<u8>,
    flag: Ptr<c_int>,
) -> Result<()> {
    ensure!(room.get()? >= 0, MPI_ERR_ARG, "the buffer's length is negative");
    let Some(text) = look_up(info, key, flag)? else { return Ok(()) };
    value.write_text(&text, room.get()?)?;
    room.set(text.len() as c_int + 1)
}

pub(crate) fn info_get(
    info: MPI_Info,
    key: Ptr<u8>,
    len: c_int,
    value: Ptr<u8>,
    flag: Ptr<c_int>,
) -> Result<()> {
    ensure!(len >= 0, MPI_ERR_ARG, "the buffer's length is negative");
    let Some(text) = look_up(info, key, flag)? else { return Ok(()) };
    value.write_text(&text, len.saturating_add(1)).map(drop)
}

pub(crate) fn info_get_valuelen(
    info: MPI_Info,
    key: Ptr<u8>,
    len: Ptr<c_int>,
    flag: Ptr<c_int>,
) -> Result<()> {
    look_up(info, key, flag)?.map_or(Ok(()), |text| len.set(text.len() as c_int))
}

pub(crate) fn info_get_nkeys(info: MPI_Info, count: Ptr<c_int>) -> Result<()> {
    count.set(Info::with(info, |hints| hints.0.len() as c_int)?)
}

pub(crate) fn info_get_nthkey(info: MPI_Info, n: c_int, key: Ptr<u8>) -> Result<()> {
    let found = Info::with(info, |hints| hints.0.get(n as usize).map(|(key, _)| key.clone()))?;
    let found = found.ok_or_else(|| error!(MPI_ERR_ARG, "there is no key number {n}"))?;
    key.write_text(&found, MPI_MAX_INFO_KEY).map(drop)
}

pub(crate) fn abi_get_info(info: Ptr<MPI_Info>) -> Result<()> {
    let [aint, count, offset] =
        [size_of::<MPI_Aint>(), size_of::<MPI_Count>(), size_of::<MPI_Offset>()]
            .map(|it| it.to_string());
    let sizes =
        [("mpi_aint_size", &*aint), ("mpi_count_size", &*count), ("mpi_offset_size", &*offset)];
    Hints::from(sizes).give(info)
}

/// The only kind of resource that the library tells apart is the host, and a process has one.
pub(crate) fn get_hw_resource_info(info: Ptr<MPI_Info>) -> Result<()> {
    Hints::from([("mpi_shared_memory", "true")]).give(info)
}
