//! The tool information interface, `MPI_T`: `pml`'s counters and settings.

#![expect(clippy::too_many_arguments, reason = "the standard chose them")]

pub(crate) mod category;
pub(crate) mod control;
pub(crate) mod event;
pub(crate) mod performance;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use pml::{Builder, Setting, Snapshot};

use self::performance::HandleState;
use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::pointer::Ptr;
use crate::runtime;
use crate::threads::{is_threaded, lock};

/// The one enumeration: which device each slot of a performance variable stands for.
const DEVICES: MPI_T_enum = MPI_T_enum(2);

struct Tool {
    /// Calls to `MPI_T_init_thread` that no `MPI_T_finalize` has matched.
    users: usize,
    thread_level: c_int,
    /// Handles are numbered from above the predefined ones, and never reused.
    last_handle: usize,
    controls: BTreeMap<MPI_T_cvar_handle, String>,
    sessions: BTreeMap<MPI_T_pvar_session, BTreeMap<MPI_T_pvar_handle, HandleState>>,
    /// The variables as `MPI_Finalize` left them.
    last_snapshot: Option<Snapshot>,
}

static TOOL: Mutex<Tool> = Mutex::new(Tool {
    users: 0,
    thread_level: MPI_THREAD_SINGLE,
    last_handle: DEVICES.0,
    controls: BTreeMap::new(),
    sessions: BTreeMap::new(),
    last_snapshot: None,
});

fn tool() -> Result<MutexGuard<'static, Tool>> {
    let tool = lock(&TOOL);
    ensure!(tool.users > 0, MPI_T_ERR_NOT_INITIALIZED, "MPI_T is not initialized");
    Ok(tool)
}

impl Tool {
    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    /// There are no performance variables before `MPI_Init`.
    fn snapshot(&self) -> Result<Option<Snapshot>> {
        match runtime::get() {
            Ok(runtime) => runtime.worker.snapshot().map(Some),
            Err(_) => Ok(self.last_snapshot.clone()),
        }
    }

    fn settings(&self) -> Result<Vec<Setting>> {
        match runtime::get() {
            Ok(runtime) => runtime.worker.settings(),
            Err(_) => Ok(Builder::from_env()?.settings()),
        }
    }

    fn devices(&self, enumeration: MPI_T_enum) -> Result<Vec<String>> {
        let snapshot = self.snapshot()?.filter(|_| enumeration == DEVICES);
        Ok(snapshot.ok_or_else(|| error!(MPI_T_ERR_INVALID_HANDLE, "no such enumeration"))?.devices)
    }
}

/// Whether a tool has been promised that it may read variables from a thread of its own.
pub(crate) fn has_threads() -> bool {
    tool().is_ok_and(|tool| tool.thread_level == MPI_THREAD_MULTIPLE)
}

/// Keeps the variables' last values, and runs `stop` while no tool is using the runtime.
pub(crate) fn save_variables_then<R>(stop: impl FnOnce() -> R) -> R {
    let mut tool = lock(&TOOL);
    tool.last_snapshot = tool.snapshot().ok().flatten();
    stop()
}

/// Returns a string in this interface's way: `len` is the room going in, and the room needed
/// coming out, and either pointer may be null.
fn give_text(text: &str, out: Ptr<u8>, len: Ptr<c_int>) -> Result<()> {
    let Some(len) = len.optional() else { return Ok(()) };
    if out.optional().is_some() && len.get() > 0 {
        out.write_text(text.as_bytes(), len.get())?;
    }
    len.set(text.len() as c_int + 1);
    Ok(())
}

fn nth<T>(items: impl IntoIterator<Item = T>, index: c_int) -> Result<T> {
    let found = usize::try_from(index).ok().and_then(|index| items.into_iter().nth(index));
    found.ok_or_else(|| error!(MPI_T_ERR_INVALID_INDEX, "there is no item {index}"))
}

fn give_index(found: Option<usize>, index: Ptr<c_int>) -> Result<()> {
    index
        .set(found.ok_or_else(|| error!(MPI_T_ERR_INVALID_NAME, "nothing has that name"))? as c_int)
}

pub(crate) fn init_thread(required: c_int, provided: Ptr<c_int>) -> Result<()> {
    let mut tool = lock(&TOOL);
    let mut level = runtime::thread_level(required);
    // It is too late to give the worker a lock.
    if runtime::get().is_ok() && !is_threaded() {
        level = level.min(MPI_THREAD_SERIALIZED);
    }
    provided.set(level)?;
    (tool.users, tool.thread_level) = (tool.users + 1, tool.thread_level.max(level));
    Ok(())
}

pub(crate) fn finalize() -> Result<()> {
    let mut tool = tool()?;
    tool.users -= 1;
    if tool.users == 0 {
        tool.thread_level = MPI_THREAD_SINGLE;
        (tool.controls, tool.sessions) = Default::default();
    }
    Ok(())
}

pub(crate) fn enum_get_info(
    enumeration: MPI_T_enum,
    items: Ptr<c_int>,
    name: Ptr<u8>,
    name_len: Ptr<c_int>,
) -> Result<()> {
    items.set_unless_null(tool()?.devices(enumeration)?.len() as c_int);
    give_text("devices", name, name_len)
}

pub(crate) fn enum_get_item(
    enumeration: MPI_T_enum,
    index: c_int,
    value: Ptr<c_int>,
    name: Ptr<u8>,
    name_len: Ptr<c_int>,
) -> Result<()> {
    let device = nth(tool()?.devices(enumeration)?, index)?;
    value.set_unless_null(index);
    give_text(&device, name, name_len)
}
