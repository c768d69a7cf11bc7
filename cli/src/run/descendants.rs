//! This process's descendants, whatever session or process group they have moved to.

use std::collections::HashMap;
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    waitid, waitpid,
};

/// Makes this process the new parent of any descendant whose own parent dies.
pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

pub(super) fn has_children() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, peek).is_ok()
}

pub(super) fn children() -> Vec<Pid> {
    children_by_parent().remove(&getpid()).unwrap_or_default()
}

/// The `children` and their descendants. Parents come before their children.
pub(super) fn with_descendants(children: Vec<Pid>) -> Vec<Pid> {
    let (mut tree, mut found) = (children_by_parent(), children);
    let mut visited = 0;
    while let Some(parent) = found.get(visited) {
        found.extend(tree.remove(parent).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Kills and reaps every descendant, except the children in `spared` and theirs.
///
/// It goes a generation at a time, since each one's orphans become our children. Only children are
/// signalled, and their ids cannot pass to another process until we reap them.
pub(super) fn kill_all(spared: &[Pid]) {
    loop {
        let mut killed = children();
        killed.retain(|pid| !spared.contains(pid) && kill_process(*pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            // Its status is of no interest, and a failure leaves it for the next round.
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

fn children_by_parent() -> HashMap<Pid, Vec<Pid>> {
    let mut tree = HashMap::<_, Vec<_>>::new();
    if !has_children() || !proc_is_ours() {
        return tree;
    }
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(parse_pid);
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
            tree.entry(parent).or_default().push(pid);
        }
    }
    tree
}

/// A `/proc` that was mounted for another PID namespace names the wrong processes.
pub(super) fn proc_is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|me| me.as_os_str() == &*std::process::id().to_string())
}

/// What follows the name in the `stat` file of a process's or thread's folder in `/proc`.
pub(super) fn stat_fields(folder: &str) -> Option<String> {
    let stat = fs::read(format!("{folder}/stat")).ok()?;
    // "PID (NAME) STATE PARENT …", where the name may hold any byte.
    String::from_utf8(stat.rsplit(|&byte| byte == b')').next()?.to_vec()).ok()
}

fn parent_of(pid: Pid) -> Option<Pid> {
    parse_pid(stat_fields(&format!("/proc/{}", pid.as_raw_pid()))?.split_whitespace().nth(1)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}
