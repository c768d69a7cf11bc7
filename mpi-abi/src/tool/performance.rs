//! Performance variables. Each is an array with a slot for every device, and is always running.
//! A counter starts from zero for each handle, and only counters can be reset or written.

use std::collections::BTreeMap;

use pml::Variable;
use pml::btl::Class;

use super::{DEVICES, Tool, give_index, give_text, nth, tool};
use crate::abi::*;
use crate::error::{Error, Result, ensure, error};
use crate::pointer::Ptr;

/// The variable whose values are items of the enumeration, and so have to be `int`s.
const DEVICES_INDEX: c_int = 0;

/// What a handle stands for.
pub(super) struct HandleState {
    index: c_int,
    /// For a counter, the values that count as zero.
    origin: Option<Vec<u64>>,
}

impl HandleState {
    fn read(&self, now: &[u64], buffer: Address) -> Result<()> {
        for (slot, value) in now.iter().enumerate() {
            let value = value.wrapping_sub(self.origin.as_ref().map_or(0, |origin| origin[slot]));
            match self.index {
                DEVICES_INDEX => buffer.cast().at(slot).set(value as c_int)?,
                _ => buffer.cast().at(slot).set(value)?,
            }
        }
        Ok(())
    }

    fn origin(&mut self) -> Result<&mut Vec<u64>> {
        self.origin.as_mut().ok_or_else(|| error!(MPI_T_ERR_PVAR_NO_WRITE, "it is read-only"))
    }
}

impl Tool {
    pub(super) fn variables(&self) -> Result<Vec<Variable>> {
        Ok(self.snapshot()?.map(|snapshot| snapshot.variables).unwrap_or_default())
    }

    fn session(
        &mut self,
        session: MPI_T_pvar_session,
    ) -> Result<&mut BTreeMap<MPI_T_pvar_handle, HandleState>> {
        self.sessions
            .get_mut(&session)
            .ok_or_else(|| error!(MPI_T_ERR_INVALID_SESSION, "no such session"))
    }
}

fn no_handle() -> Error {
    error!(MPI_T_ERR_INVALID_HANDLE, "no such handle in this session")
}

/// Runs `work` on a handle's state and its variable's present values.
fn with_handle(
    session: MPI_T_pvar_session,
    handle: MPI_T_pvar_handle,
    work: impl FnOnce(&mut HandleState, Vec<u64>) -> Result<()>,
) -> Result<()> {
    let mut tool = tool()?;
    let variables = tool.variables()?;
    let state = tool.session(session)?.get_mut(&handle).ok_or_else(no_handle)?;
    work(state, nth(variables, state.index)?.values)
}

fn class(index: c_int, variable: &Variable) -> c_int {
    match variable.class {
        _ if index == DEVICES_INDEX => MPI_T_PVAR_CLASS_STATE,
        Class::Counter => MPI_T_PVAR_CLASS_COUNTER,
        Class::HighWater => MPI_T_PVAR_CLASS_HIGHWATERMARK,
        _ => MPI_T_PVAR_CLASS_LEVEL,
    }
}

pub(crate) fn pvar_get_num(number: Ptr<c_int>) -> Result<()> {
    number.set(tool()?.variables()?.len() as c_int)
}

pub(crate) fn pvar_get_info(
    index: c_int,
    name: Ptr<u8>,
    name_len: Ptr<c_int>,
    verbosity: Ptr<c_int>,
    var_class: Ptr<c_int>,
    datatype: Ptr<MPI_Datatype>,
    enumeration: Ptr<MPI_T_enum>,
    description: Ptr<u8>,
    description_len: Ptr<c_int>,
    bind: Ptr<c_int>,
    readonly: Ptr<c_int>,
    continuous: Ptr<c_int>,
    atomic: Ptr<c_int>,
) -> Result<()> {
    let variable = nth(tool()?.variables()?, index)?;
    let (is_devices, is_counter) = (index == DEVICES_INDEX, variable.class == Class::Counter);
    verbosity.set_unless_null(MPI_T_VERBOSITY_USER_BASIC);
    var_class.set_unless_null(class(index, &variable));
    datatype.set_unless_null(if is_devices { MPI_INT } else { MPI_UNSIGNED_LONG_LONG });
    enumeration.set_unless_null(if is_devices { DEVICES } else { MPI_T_ENUM_NULL });
    bind.set_unless_null(MPI_T_BIND_NO_OBJECT);
    readonly.set_unless_null((!is_counter).into());
    continuous.set_unless_null(1);
    atomic.set_unless_null(is_counter.into());
    give_text(&variable.name, name, name_len)?;
    give_text(variable.description, description, description_len)
}

pub(crate) fn pvar_get_index(name: Ptr<u8>, var_class: c_int, index: Ptr<c_int>) -> Result<()> {
    let (variables, name) = (tool()?.variables()?, name.read_text()?);
    let fits = |(at, it): (_, &Variable)| it.name.as_bytes() == name && class(at, it) == var_class;
    give_index((0..).zip(&variables).position(fits), index)
}

pub(crate) fn pvar_session_create(session: Ptr<MPI_T_pvar_session>) -> Result<()> {
    let mut tool = tool()?;
    let new = MPI_T_pvar_session(tool.new_handle());
    session.set(new)?;
    tool.sessions.insert(new, BTreeMap::new());
    Ok(())
}

pub(crate) fn pvar_session_free(session: Ptr<MPI_T_pvar_session>) -> Result<()> {
    let mut tool = tool()?;
    tool.session(session.get()?)?;
    tool.sessions.remove(&session.get()?);
    session.set(MPI_T_PVAR_SESSION_NULL)
}

pub(crate) fn pvar_handle_alloc(
    session: MPI_T_pvar_session,
    index: c_int,
    _object: Address,
    handle: Ptr<MPI_T_pvar_handle>,
    count: Ptr<c_int>,
) -> Result<()> {
    let mut tool = tool()?;
    let (variable, new) = (nth(tool.variables()?, index)?, MPI_T_pvar_handle(tool.new_handle()));
    let session = tool.session(session)?;
    count.set(variable.values.len() as c_int)?;
    handle.set(new)?;
    let origin = (variable.class == Class::Counter).then_some(variable.values);
    session.insert(new, HandleState { index, origin });
    Ok(())
}

pub(crate) fn pvar_handle_free(
    session: MPI_T_pvar_session,
    handle: Ptr<MPI_T_pvar_handle>,
) -> Result<()> {
    tool()?.session(session)?.remove(&handle.get()?).ok_or_else(no_handle)?;
    handle.set(MPI_T_PVAR_HANDLE_NULL)
}

/// `MPI_T_PVAR_ALL_HANDLES` passes over continuous variables, which is all of them.
pub(crate) fn pvar_start(session: MPI_T_pvar_session, handle: MPI_T_pvar_handle) -> Result<()> {
    let is_known = tool()?.session(session)?.contains_key(&handle);
    ensure!(!is_known, MPI_T_ERR_PVAR_NO_STARTSTOP, "it is continuous");
    if handle == MPI_T_PVAR_ALL_HANDLES { Ok(()) } else { Err(no_handle()) }
}

pub(crate) use pvar_start as pvar_stop;

pub(crate) fn pvar_read(
    session: MPI_T_pvar_session,
    handle: MPI_T_pvar_handle,
    buffer: Address,
) -> Result<()> {
    with_handle(session, handle, |state, now| state.read(&now, buffer))
}

pub(crate) fn pvar_readreset(
    session: MPI_T_pvar_session,
    handle: MPI_T_pvar_handle,
    buffer: Address,
) -> Result<()> {
    with_handle(session, handle, |state, now| {
        state.origin()?;
        state.read(&now, buffer)?;
        state.origin = Some(now);
        Ok(())
    })
}

pub(crate) fn pvar_reset(session: MPI_T_pvar_session, handle: MPI_T_pvar_handle) -> Result<()> {
    if handle != MPI_T_PVAR_ALL_HANDLES {
        return with_handle(session, handle, |state, now| {
            state.origin().map(|origin| *origin = now)
        });
    }
    let mut tool = tool()?;
    let variables = tool.variables()?;
    for state in tool.session(session)?.values_mut().filter(|state| state.origin.is_some()) {
        state.origin = Some(nth(&variables, state.index)?.values.clone());
    }
    Ok(())
}

pub(crate) fn pvar_write(
    session: MPI_T_pvar_session,
    handle: MPI_T_pvar_handle,
    buffer: Address,
) -> Result<()> {
    with_handle(session, handle, |state, now| {
        for (slot, origin) in state.origin()?.iter_mut().enumerate() {
            *origin = now[slot].wrapping_sub(buffer.cast().at(slot).get()?);
        }
        Ok(())
    })
}
