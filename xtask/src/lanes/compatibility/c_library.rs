//! The names that a C program can use.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::{Names, Tree};
use crate::shell;

/// What the MPI library exports.
pub(super) fn symbols(tree: &Tree) -> Result<Names> {
    let mut nm = Command::new("nm");
    let table = shell::read(nm.args(["--dynamic", "--defined-only"]).arg(&tree.mpi_library))?;
    Ok(table.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from).collect())
}

/// The functions, types and constants that `mpi.h` mentions.
pub(super) fn header_names(tree: &Tree) -> Result<Names> {
    let header = fs::read_to_string(&tree.mpi_header)?;
    let words = header.split(|it: char| !it.is_alphanumeric() && it != '_');
    let names = words.filter(|word| word.trim_start_matches('P').starts_with("MPI_"));
    Ok(names.map(String::from).collect())
}
