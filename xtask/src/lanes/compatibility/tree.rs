//! The two source trees that are compared, and what is built from each.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Names, RELEASE, empty_folder, lane_folder};
use crate::artifacts::Artifacts;
use crate::crates::{self, Crate};
use crate::shell;

const MPI: &str = "tagwire-mpi-abi";

pub(super) struct Tree {
    pub(super) root: PathBuf,
    /// The published crates that Rust code can depend on.
    pub(super) libraries: Vec<Crate>,
    pub(super) tagwire: PathBuf,
    pub(super) mpi_library: PathBuf,
    pub(super) mpi_header: PathBuf,
    version: Version,
}

#[derive(Clone, Copy)]
enum Version {
    Released,
    Current,
}

impl Tree {
    /// Unpacks the release from the repository's history, and builds it.
    pub(super) fn released() -> Result<Self> {
        let root = empty_folder("released")?;
        let archive = root.join("archive.tar");
        let mut git = Command::new("git");
        git.current_dir(shell::root()).args(["archive", "--output"]).arg(&archive).arg(RELEASE);
        shell::run(&mut git).with_context(|| {
            format!(
                "the release, commit {RELEASE:.7}, is not in this repository's history; \
                 in a shallow clone, run `git fetch --unshallow`"
            )
        })?;
        // The files get the commit's date, so Cargo finds an earlier build of them up to date.
        shell::run(Command::new("tar").current_dir(&root).arg("-xf").arg(&archive))?;
        Self::build(root, Version::Released)
    }

    /// Builds the working tree.
    pub(super) fn current() -> Result<Self> {
        Self::build(shell::root().into(), Version::Current)
    }

    fn build(root: PathBuf, version: Version) -> Result<Self> {
        let cargo = || version.cargo(&root);
        let mut libraries = crates::published_by(cargo())?;
        libraries.retain(Crate::is_library);
        let selection = ["--quiet", "--package", "tagwire", "--package", MPI];
        let built = Artifacts::build_with(cargo(), selection)?;
        Ok(Self {
            libraries,
            tagwire: built.program("tagwire", "tagwire")?.into(),
            mpi_library: built.shared_library(MPI)?.into(),
            mpi_header: built.generated(MPI)?.join("mpi.h"),
            root,
            version,
        })
    }

    /// Cargo, set to run in this tree.
    pub(super) fn cargo(&self) -> Command {
        self.version.cargo(&self.root)
    }

    /// Where `cargo doc` writes this tree's pages.
    pub(super) fn doc_folder(&self) -> PathBuf {
        match self.version {
            Version::Released => shell::target_dir().join(lane_folder()).join("doc"),
            Version::Current => shell::target_dir().join("doc"),
        }
    }

    /// Each feature of each library, as `package/feature`.
    pub(super) fn features(&self) -> Names {
        let named =
            |it: &Crate| Vec::from_iter(it.features.keys().map(|f| format!("{}/{f}", it.name)));
        self.libraries.iter().flat_map(named).collect()
    }
}

impl Version {
    /// The two trees must not share an output folder. Their crates have the same names, versions
    /// and relative paths, so Cargo would take one tree's build for the other's.
    fn cargo(self, root: &Path) -> Command {
        let mut cargo = shell::cargo();
        cargo.current_dir(root);
        if let Self::Released = self {
            shell::unoptimised(&mut cargo, &lane_folder());
        }
        cargo
    }
}
