//! Finding the PMIx server among this process's ancestors.

use std::fs;
use std::path::{Path, PathBuf};

use crate::ancestors::ancestors;

/// The launcher's daemon on this host.
#[derive(Debug)]
pub(super) struct Server {
    pub(super) pid: u32,
    /// The libpmix that it runs on, which is often in a folder that the loader does not search.
    pub(super) library: Option<PathBuf>,
}

impl Server {
    pub(super) fn find() -> Option<Self> {
        ancestors().find_map(|pid| {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            let library = libpmix_in(&read("maps")).map(Path::to_owned);
            // Slurm's daemon belongs to root, so a user cannot read its map.
            (library.is_some() || read("comm") == "slurmstepd\n").then_some(Self { pid, library })
        })
    }
}

fn libpmix_in(maps: &str) -> Option<&Path> {
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    files.find(|file| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libpmix.so"))
    })
}
