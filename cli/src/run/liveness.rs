//! Whether a process is on its way out, before anyone can wait for it.

use std::fs;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, test_kill_process};

use super::descendants::{proc_is_ours, stat_fields};

/// The kernel's `PF_EXITING`, which a thread gets before it lets go of its memory and files.
const EXITING: u64 = 0x4;
/// The kernel's `PF_SIGNALED`, which a thread gets from a fatal signal before any core is dumped.
const SIGNALED: u64 = 0x400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Liveness {
    /// It runs, or `/proc` cannot tell.
    Alive,
    /// The kernel is dumping its core or tearing it down. It will end with no help.
    Dying,
    Dead,
}

pub(super) fn of(process: Pid) -> Liveness {
    let folder = format!("/proc/{}", process.as_raw_pid());
    let main = Thread::read(&folder);
    if main.is_some_and(|main| !main.exiting && !main.killed) || !proc_is_ours() {
        return Liveness::Alive;
    }
    // The main thread may exit alone, and leave the others running.
    let tasks = fs::read_dir(format!("{folder}/task")).into_iter().flatten().flatten();
    let threads = tasks.filter_map(|task| Thread::read(task.path().to_str()?));
    let threads: Vec<_> = threads.filter(|thread| !thread.ended).collect();
    if threads.is_empty() {
        // It may also be hidden from us, as a set-user-ID program can be.
        let hidden = main.is_none() && test_kill_process(process) != Err(Errno::SRCH);
        if hidden { Liveness::Alive } else { Liveness::Dead }
    } else if threads.iter().any(|it| it.killed) || threads.iter().all(|it| it.exiting) {
        Liveness::Dying
    } else {
        Liveness::Alive
    }
}

#[derive(Clone, Copy)]
struct Thread {
    killed: bool,
    exiting: bool,
    ended: bool,
}

impl Thread {
    fn read(folder: &str) -> Option<Self> {
        let fields = stat_fields(folder)?;
        let number = |index| fields.split_whitespace().nth(index)?.parse::<u64>().ok();
        let (flags, pending) = (number(6)?, number(28)?);
        // A thread that ends its process leaves `SIGKILL` pending for all the others.
        let killed = flags & SIGNALED != 0 || pending >> (Signal::KILL.as_raw() - 1) & 1 != 0;
        let ended = fields.trim_start().starts_with(['Z', 'X']);
        Some(Self { killed, exiting: flags & EXITING != 0, ended })
    }
}
