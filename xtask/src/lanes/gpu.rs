//! The CUDA tests on a real GPU. They run from a folder that needs no Rust, so that it can be
//! carried to another machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Only fill FOLDER. Copy it to a machine with a GPU, and start `FOLDER/run` there
    #[arg(long, value_name = "FOLDER")]
    pack: Option<PathBuf>,
    /// Rehearse on the simulator, with a debug build
    #[arg(long)]
    simulated: bool,
}

impl Options {
    pub(crate) fn run(self) -> Result<()> {
        let folder = self.pack.clone().unwrap_or_else(|| shell::target_dir().join("gpu"));
        if self.pack.is_none() && !self.simulated {
            shell::require(&[("nvidia-smi", "nvidia-smi nvidia-driver")])
                .context("this lane needs a GPU; try --pack or --simulated")?;
        }
        pack(&folder, if self.simulated { "dev" } else { "release" })?;
        if self.pack.is_some() {
            println!("copy {0} to a machine with a GPU, and start {0}/run there", folder.display());
            return Ok(());
        }
        shell::run(Command::new(folder.join("run")).args(self.simulated.then_some("--simulated")))
    }
}

fn pack(folder: &Path, profile: &str) -> Result<()> {
    let files = [
        ("cuda-ipc-tests", build(profile, "tagwire-cuda-ipc", "--test", "gpu")?),
        ("pml-tests", build(profile, "tagwire-pml", "--test", "cuda")?),
        ("tagwire", build(profile, "tagwire", "--bin", "tagwire")?),
        ("libcuda_sim.so", build(profile, "tagwire-cuda-sim", "--lib", "cuda_sim")?),
        ("libverbs_model.so", build(profile, "tagwire-verbs-model", "--lib", "verbs_model")?),
    ];
    fs::create_dir_all(folder)?;
    for (name, built) in files {
        fs::copy(built, folder.join(name))?;
        if shell::which("strip").is_some() {
            shell::run(Command::new("strip").arg("--strip-debug").arg(folder.join(name)))?;
        }
    }
    fs::write(folder.join("run"), include_str!("gpu.sh"))?;
    Ok(fs::set_permissions(folder.join("run"), fs::Permissions::from_mode(0o755))?)
}

/// Builds the target `name`, and returns its program or shared library.
fn build(profile: &str, package: &str, kind: &str, name: &str) -> Result<PathBuf> {
    let mut cargo = shell::cargo();
    cargo.args(["build", "--message-format=json-render-diagnostics", "--profile", profile]);
    cargo.args(["--package", package, kind]).args((kind != "--lib").then_some(name));
    let messages = shell::read(&mut cargo)?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = messages.rev().find(|message| message["target"]["name"] == name);
    let files = built.as_ref().and_then(|message| message["filenames"].as_array());
    let mut files = files.into_iter().flatten().filter_map(Value::as_str);
    let file = files.find(|file| !file.ends_with(".rlib"));
    Ok(file.with_context(|| format!("cargo built no {name}"))?.into())
}
