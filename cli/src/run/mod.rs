//! `tagwire run`, which is also `mpiexec` and `mpirun`: the launcher for one host.
//!
//! ```text
//! tagwire run                the front: takes the user's signals, returns the job's status
//! └─ tagwire supervise       starts and reaps the ranks, answers PMI-1, forwards output
//!    ├─ rank 0
//!    └─ rank 1 …
//! ```
//!
//! There are two processes because none can clean up after its own `SIGKILL`. Both adopt orphaned
//! descendants, and whichever outlives the other kills them all. The supervisor has a process
//! group of its own, out of reach of a signal to the job's. The ranks stay in the front's, so the
//! terminal treats them like any other foreground program.

mod binding;
mod causes;
mod descendants;
mod front;
mod job;
mod liveness;
mod options;
mod output;
mod pmi_server;
mod rank_table;
mod ranks;
mod signals;
mod supervisor;
mod syntax;
mod terminator;

pub(crate) use job::Job;
pub(crate) use options::Segment;
pub(crate) use supervisor::Supervise;
