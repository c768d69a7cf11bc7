//! Control variables: each setting, as a read-only string under its environment variable's name.

use super::{give_index, give_text, nth, tool};
use crate::abi::*;
use crate::error::{Error, Result, error};
use crate::pointer::Ptr;

fn no_handle() -> Error {
    error!(MPI_T_ERR_INVALID_HANDLE, "no such handle")
}

pub(crate) fn cvar_get_num(number: Ptr<c_int>) -> Result<()> {
    number.set(tool()?.settings()?.len() as c_int)
}

pub(crate) fn cvar_get_info(
    index: c_int,
    name: Ptr<u8>,
    name_len: Ptr<c_int>,
    verbosity: Ptr<c_int>,
    datatype: Ptr<MPI_Datatype>,
    enumeration: Ptr<MPI_T_enum>,
    description: Ptr<u8>,
    description_len: Ptr<c_int>,
    bind: Ptr<c_int>,
    scope: Ptr<c_int>,
) -> Result<()> {
    let setting = nth(tool()?.settings()?, index)?;
    verbosity.set_unless_null(MPI_T_VERBOSITY_USER_BASIC);
    datatype.set_unless_null(MPI_CHAR);
    enumeration.set_unless_null(MPI_T_ENUM_NULL);
    bind.set_unless_null(MPI_T_BIND_NO_OBJECT);
    scope.set_unless_null(MPI_T_SCOPE_READONLY);
    give_text(&setting.variable, name, name_len)?;
    give_text(setting.description, description, description_len)
}

pub(crate) fn cvar_get_index(name: Ptr<u8>, index: Ptr<c_int>) -> Result<()> {
    let (settings, name) = (tool()?.settings()?, name.read_text()?);
    give_index(settings.iter().position(|setting| setting.variable.as_bytes() == name), index)
}

pub(crate) fn cvar_handle_alloc(
    index: c_int,
    _object: Address,
    handle: Ptr<MPI_T_cvar_handle>,
    count: Ptr<c_int>,
) -> Result<()> {
    let mut tool = tool()?;
    let (value, new) = (nth(tool.settings()?, index)?.value, MPI_T_cvar_handle(tool.new_handle()));
    count.set(value.len() as c_int + 1)?;
    handle.set(new)?;
    tool.controls.insert(new, value);
    Ok(())
}

pub(crate) fn cvar_handle_free(handle: Ptr<MPI_T_cvar_handle>) -> Result<()> {
    tool()?.controls.remove(&handle.get()?).ok_or_else(no_handle)?;
    handle.set(MPI_T_CVAR_HANDLE_NULL)
}

pub(crate) fn cvar_read(handle: MPI_T_cvar_handle, buffer: Address) -> Result<()> {
    let tool = tool()?;
    let value = tool.controls.get(&handle).ok_or_else(no_handle)?;
    buffer.cast().write_text(value.as_bytes(), c_int::MAX).map(drop)
}

pub(crate) fn cvar_write(handle: MPI_T_cvar_handle, _buffer: Address) -> Result<()> {
    tool()?.controls.get(&handle).ok_or_else(no_handle)?;
    Err(error!(MPI_T_ERR_CVAR_SET_NEVER, "settings come from the environment"))
}
