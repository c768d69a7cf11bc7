//! `cargo xtask dist`: a folder with all that a C program needs, which works wherever it is moved.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::artifacts::Artifacts;
use crate::shell;

const LIBRARY: &str = "tagwire-mpi-abi";

pub(crate) fn run() -> Result<()> {
    let dist = Dist::usual();
    dist.build()?;
    println!("{}", dist.0.display());
    Ok(())
}

/// The folder, by its path.
pub(crate) struct Dist(pub(crate) PathBuf);

impl Dist {
    pub(crate) fn usual() -> Self {
        Self(shell::target_dir().join("dist"))
    }

    /// Builds everything, and fills the folder afresh.
    pub(crate) fn build(&self) -> Result<()> {
        let built = Artifacts::build(["--release", "--package", LIBRARY, "--package", "tagwire"])?;
        let (generated, source) = (built.generated(LIBRARY)?, shell::root());

        // New files rather than new contents, since a running program may have the old ones mapped.
        if self.0.exists() {
            fs::remove_dir_all(&self.0)?;
        }
        for (from, to) in [
            (built.program("tagwire", "tagwire")?, "bin/tagwire"),
            (&source.join("mpi-abi/abi/mpicc"), "bin/mpicc"),
            (&generated.join("mpi.h"), "include/mpi.h"),
            (built.shared_library(LIBRARY)?, "lib/libmpi_abi.so.1"),
            (&generated.join("tagwire.pc"), "lib/pkgconfig/tagwire.pc"),
            (&source.join("LICENSE-APACHE"), "LICENSE-APACHE"),
            (&source.join("LICENSE-MIT"), "LICENSE-MIT"),
        ] {
            let to = self.0.join(to);
            fs::create_dir_all(to.parent().unwrap_or(&self.0))?;
            fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        }
        for (target, link) in [
            ("tagwire", "bin/mpiexec"),
            ("tagwire", "bin/mpirun"),
            ("mpicc", "bin/mpicxx"),
            ("mpicc", "bin/mpic++"),
            ("mpicc", "bin/mpiCC"),
            ("libmpi_abi.so.1", "lib/libmpi_abi.so"),
            // For a Makefile that passes `-lmpi` to the plain compiler.
            ("libmpi_abi.so.1", "lib/libmpi.so"),
        ] {
            symlink(target, self.0.join(link))?;
        }
        Ok(())
    }

    pub(crate) fn tagwire(&self) -> PathBuf {
        self.0.join("bin/tagwire")
    }

    pub(crate) fn compiler(&self) -> Command {
        Command::new(self.0.join("bin/mpicc"))
    }

    /// `tagwire run`, ready for its options. Whatever `libmpi_abi` a program was linked with, it
    /// gets this one.
    pub(crate) fn launcher(&self) -> Command {
        let mut command = Command::new(self.tagwire());
        command.arg("run").env("LD_LIBRARY_PATH", self.library_path());
        command
    }

    /// `LD_LIBRARY_PATH` with this library first.
    pub(crate) fn library_path(&self) -> std::ffi::OsString {
        let mut path = self.0.join("lib").into_os_string();
        if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            path.extend([":".as_ref(), rest.as_os_str()]);
        }
        path
    }
}
