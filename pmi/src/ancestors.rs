//! The processes above this one.

use std::os::unix::process::parent_id;

/// This process's parent, its parent and so on, stopping short of process 1.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(parent_id()), |&pid| parent_of(pid)).take_while(|&pid| pid > 1)
}

/// What can be seen of an ancestor. All of it is empty where `/proc` keeps it from us.
#[derive(Debug)]
pub(crate) struct Ancestor {
    pub(crate) pid: u32,
    /// The name of its program, cut to 15 bytes.
    pub(crate) name: String,
    /// The `NAME=value` entries that it was started with.
    pub(crate) environment: Vec<String>,
}

impl Ancestor {
    pub(crate) fn read(pid: u32) -> Self {
        let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let environment = read("environ").split(|&byte| byte == 0).map(text).collect();
        Self { pid, name: text(read("comm").trim_ascii_end()), environment }
    }
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
