//! The processes above this one.

use std::os::unix::process::parent_id;

/// This process's parent, its parent and so on, stopping short of process 1.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(parent_id()), |&pid| parent_of(pid)).take_while(|&pid| pid > 1)
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
