//! The steps of `MPI_Init` and `MPI_Finalize`, which involve every part of the library.

use pml::Worker;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Result, ensure};
use crate::mode::Attached;
use crate::{request, runtime, threads, token, tool};

pub(crate) fn init(thread_level: c_int) -> Result<()> {
    ensure!(!runtime::is_initialized(), MPI_ERR_OTHER, "MPI can be initialized only once");
    threads::set_threaded(thread_level == MPI_THREAD_MULTIPLE || tool::has_threads());
    runtime::start(Worker::join()?, thread_level)
}

pub(crate) fn finalize() -> Result<()> {
    let (worker, world) = runtime::enter(MPI_COMM_WORLD)?;
    let (_, myself) = runtime::enter(MPI_COMM_SELF)?;
    // The attributes go first, since their callbacks may still communicate.
    myself.attributes.clear(MPI_COMM_SELF)?;
    world.attributes.clear(MPI_COMM_WORLD)?;
    Comm::revoke_all_failed();
    // A rank that left early would fail the probes and freed receives of those still at work. The
    // flush keeps the barrier from overtaking messages that those receives are to match.
    let flushed = worker.flush();
    let met = worker.barrier();
    let drained = request::finish_freed().and(Attached::finalize());
    // SAFETY: `enter` found it running, and `worker` is not used again. The standard forbids other
    // calls during this one, except those of tools, which are locked out.
    let closed = tool::save_variables_then(|| unsafe { runtime::stop() }).close();
    token::release_retired();
    runtime::set_finalized();
    met.and(flushed).and(drained).and(closed).map_err(|error| error.with_handler(myself.handler()))
}
