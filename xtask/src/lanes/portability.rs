//! Builds that nothing else makes: each feature alone, and aarch64, with the oldest Rust allowed.

use std::iter;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{conda, crates, shell};

const OLDEST: &str = env!("CARGO_PKG_RUST_VERSION");
const X86_64: &str = "x86_64-unknown-linux-gnu";
const AARCH64: &str = "aarch64-unknown-linux-gnu";

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The sysroot of that Rust, with the targets for x86-64 and aarch64 Linux [default: one from
    /// conda-forge, installed in the user's cache]
    #[arg(long, value_name = "PREFIX")]
    toolchain: Option<PathBuf>,
}

impl Options {
    pub(super) fn run(self) -> Result<()> {
        let bin = std::path::absolute(self.toolchain.map_or_else(install, Ok)?)?.join("bin");
        let version = shell::read(Command::new(bin.join("rustc")).arg("--version"))?;
        ensure!(version.starts_with(&format!("rustc {OLDEST}")), "need Rust {OLDEST}: {version}");

        let check = |target: &str, selection: &[&str]| {
            let mut cargo = Command::new(bin.join("cargo"));
            shell::unoptimised(&mut cargo, "portability").current_dir(shell::root());
            // Lints are for the current compiler: this one has false alarms.
            cargo.env("RUSTC", bin.join("rustc")).env("RUSTFLAGS", "-Awarnings");
            shell::run(
                cargo
                    .args(["check", "--quiet", "--keep-going", "--target", target])
                    .args(selection),
            )
        };
        check(AARCH64, &["--workspace", "--all-features"])?;
        println!("ok: the workspace, for aarch64 with Rust {OLDEST}");
        for it in crates::published()? {
            for feature in iter::once("").chain(it.features.keys().map(String::as_str)) {
                let alone = ["--package", &it.name, "--no-default-features", "--features", feature];
                check(X86_64, &alone)?;
                println!("ok: {} with features [{feature}]", it.name);
            }
        }
        Ok(())
    }
}

/// Installs the toolchain unless it is there, and returns its prefix.
fn install() -> Result<PathBuf> {
    let prefix = shell::cache().context("HOME is not set")?.join(format!("tagwire-rust-{OLDEST}"));
    let parts =
        ["bin/rustc".into(), format!("lib/rustlib/{X86_64}"), format!("lib/rustlib/{AARCH64}")];
    if !parts.iter().all(|part| prefix.join(part).exists()) {
        let packages = [
            // Its dependencies are a C compiler, and the host has one.
            "--no-deps".to_owned(),
            format!("rust={OLDEST}"),
            format!("rust-std-{X86_64}={OLDEST}"),
            format!("rust-std-{AARCH64}={OLDEST}"),
        ];
        conda::create(&prefix, &packages).with_context(|| {
            format!("cannot install Rust {OLDEST}; `--toolchain PREFIX` uses one of your own")
        })?;
    }
    Ok(prefix)
}
