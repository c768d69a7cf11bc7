//! `cargo xtask dist`: a folder with all that a C program needs, which works wherever it is moved.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

const PACKAGE: &str = "tagwire-mpi-abi";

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
        let mut cargo = shell::cargo();
        cargo.args(["build", "--release", "--message-format=json-render-diagnostics"]);
        let messages = shell::read(cargo.args(["--package", PACKAGE, "--package", "tagwire"]))?;
        let messages: Vec<Value> = messages.lines().flat_map(serde_json::from_str).collect();
        // Cargo says where things are, whatever target and folders it has been configured with.
        let find = |package: &str, pointer: &str, ending: &str| {
            let id = format!("#{package}@");
            let ours = |it: &&Value| it["package_id"].as_str().is_some_and(|it| it.contains(&id));
            let mut paths =
                messages.iter().filter(ours).filter_map(|it| it.pointer(pointer)?.as_str());
            let path = paths.find(|path| path.ends_with(ending));
            path.map(Path::new).with_context(|| format!("Cargo built no {ending} for {package}"))
        };
        let (generated, source) = (find(PACKAGE, "/out_dir", "out")?, shell::root());

        // New files rather than new contents, since a running program may have the old ones mapped.
        if self.0.exists() {
            fs::remove_dir_all(&self.0)?;
        }
        for (from, to) in [
            (find("tagwire", "/executable", "/tagwire")?, "bin/tagwire"),
            (&source.join("mpi-abi/abi/mpicc"), "bin/mpicc"),
            (&generated.join("mpi.h"), "include/mpi.h"),
            (find(PACKAGE, "/filenames/0", "/libmpi_abi.so")?, "lib/libmpi_abi.so.1"),
            (&generated.join("tagwire.pc"), "lib/pkgconfig/tagwire.pc"),
            (&source.join("LICENSE-APACHE"), "LICENSE-APACHE"),
            (&source.join("LICENSE-MIT"), "LICENSE-MIT"),
        ] {
            let to = self.0.join(to);
            fs::create_dir_all(to.parent().unwrap_or(&self.0))?;
            fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        }
        symlink("libmpi_abi.so.1", self.0.join("lib/libmpi_abi.so"))?;
        Ok(symlink("mpicc", self.0.join("bin/mpicxx"))?)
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
