//! The state between `MPI_Init` and `MPI_Finalize`.

use std::fmt::Display;
use std::io::{Cursor, Write};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pml::{Rank, Worker};
use rustix::thread::{Pid, gettid};

use crate::abi::*;
use crate::any_group::AnyGroup;
use crate::comm::{Comm, CommRef};
use crate::error::{Result, error};
use crate::object::Object;
use crate::threads::is_threaded;
use crate::worker::AnyWorker;

pub(crate) struct Runtime {
    pub(crate) worker: AnyWorker,
    pub(crate) thread_level: c_int,
    /// The thread that called `MPI_Init`.
    pub(crate) main_thread: Pid,
    pub(crate) appnum: Option<c_int>,
    world: CommRef,
    myself: CommRef,
}

/// The well-known contexts of the predefined communicators.
const WORLD_CONTEXTS: u32 = 1;
const SELF_CONTEXTS: u32 = 2;

/// Null outside `MPI_Init` and `MPI_Finalize`.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
/// Set by `MPI_Init`. It outlasts the runtime, for the errors of `MPI_Finalize` and later calls.
static RANK: OnceLock<Rank> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_initialized() -> bool {
    RANK.get().is_some()
}

pub(crate) fn is_finalized() -> bool {
    FINALIZED.load(Acquire)
}

#[inline(always)]
fn running() -> Option<&'static Runtime> {
    // SAFETY: the runtime lasts until `MPI_Finalize`, which the standard forbids during other
    // calls, and after which nothing that refers to it can be reached without passing here. Threads
    // use it together only if it was made for that.
    unsafe { RUNTIME.load(Acquire).as_ref() }
}

#[inline(always)]
pub(crate) fn get() -> Result<&'static Runtime> {
    running().ok_or_else(|| {
        let when = || if is_finalized() { "after MPI_Finalize" } else { "before MPI_Init" };
        error!(MPI_ERR_OTHER, "called {}", when())
    })
}

/// The lowest level of thread support that is at least `required`, or else the highest.
pub(crate) fn thread_level(required: c_int) -> c_int {
    let levels = [MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED];
    levels.into_iter().find(|&level| level >= required).unwrap_or(MPI_THREAD_MULTIPLE)
}

/// Makes the runtime, and lets every function reach it.
pub(crate) fn start(worker: Worker, thread_level: c_int) -> Result<()> {
    let (rank, size, appnum) = (worker.rank(), worker.size(), worker.appnum());
    // The communicators refer to the worker, so that is put in its place first.
    let runtime = Box::into_raw(Box::new(MaybeUninit::<Runtime>::uninit())).cast::<Runtime>();
    // SAFETY: each field of the allocation is written once, before it is used. The worker stays
    // there until `stop`, after which no communicator makes a collective.
    unsafe {
        (&raw mut (*runtime).worker).write(AnyWorker::new(worker, is_threaded())?);
        let worker = &(*runtime).worker;
        let world = AnyGroup::predefined(worker, 0..size, WORLD_CONTEXTS)?;
        (&raw mut (*runtime).world).write(Comm::predefined(
            world,
            MPI_COMM_WORLD,
            "MPI_COMM_WORLD",
        )?);
        let myself = AnyGroup::predefined(worker, rank.0..rank.0 + 1, SELF_CONTEXTS)?;
        (&raw mut (*runtime).myself).write(Comm::predefined(
            myself,
            MPI_COMM_SELF,
            "MPI_COMM_SELF",
        )?);
        (&raw mut (*runtime).main_thread).write(gettid());
        (&raw mut (*runtime).appnum).write(appnum.map(|it| it as c_int));
        (&raw mut (*runtime).thread_level).write(thread_level);
    }
    RUNTIME.store(runtime, Release);
    RANK.get_or_init(|| rank);
    Ok(())
}

/// Puts the runtime out of reach, and gives its worker.
///
/// # Safety
///
/// The runtime is running, and no reference to it is used again.
pub(crate) unsafe fn stop() -> AnyWorker {
    // SAFETY: it came from a box, the swap stops new references, and the caller ends the old ones.
    unsafe { Box::from_raw(RUNTIME.swap(ptr::null_mut(), AcqRel)) }.worker
}

pub(crate) fn set_finalized() {
    FINALIZED.store(true, Release);
}

/// Ends the whole job. A signal handler may call it, so a short message is not allocated for.
pub(crate) fn abort(status: c_int, message: &dyn Display) -> ! {
    // The launcher may kill this process before `exit` gets to its buffered output.
    // SAFETY: null stands for every stream.
    unsafe { libc::fflush(ptr::null_mut()) };
    let runtime = get().ok();
    let compose = |line: &mut dyn Write| match RANK.get() {
        Some(Rank(rank)) => writeln!(line, "tagwire: rank {rank}: {message}"),
        None => writeln!(line, "tagwire: {message}"),
    };
    let (mut short, mut long) = (Cursor::new([0; 256]), Vec::new());
    let line = match compose(&mut short) {
        Ok(()) => &short.get_ref()[..short.position() as usize],
        Err(_) => compose(&mut long).map_or(&[][..], |()| &long),
    };
    let _ = rustix::io::write(std::io::stderr(), line);
    match runtime {
        Some(runtime) => runtime.worker.abort(status),
        None => std::process::exit(status),
    }
}

impl Runtime {
    /// This rank in the job.
    pub(crate) fn rank(&self) -> Rank {
        Rank(self.world.rank() as u32)
    }

    #[inline(always)]
    pub(crate) fn comm(&self, handle: MPI_Comm) -> Result<CommRef> {
        match handle {
            MPI_COMM_WORLD => Ok(self.world.clone()),
            MPI_COMM_SELF => Ok(self.myself.clone()),
            _ => CommRef::find(handle),
        }
    }
}

/// Where the fast paths start: the worker, and a valid communicator. The use is not counted, so it
/// must end before the call waits. An operation that goes on holds the communicator by its token.
#[inline(always)]
pub(crate) fn direct(handle: MPI_Comm) -> Option<(&'static AnyWorker, Object<Comm>)> {
    let runtime = running()?;
    let comm = match handle {
        MPI_COMM_WORLD => runtime.world.object(),
        _ => Object::find(handle.0)?,
    };
    Some((&runtime.worker, comm))
}

#[inline(always)]
pub(crate) fn comm(handle: MPI_Comm) -> Result<CommRef> {
    get()?.comm(handle)
}

/// The worker and a communicator, which is where most functions start.
#[inline(always)]
pub(crate) fn enter(handle: MPI_Comm) -> Result<(&'static AnyWorker, CommRef)> {
    let runtime = get()?;
    Ok((&runtime.worker, runtime.comm(handle)?))
}
