//! The release's examples and README programs, built and run as a user's project on today's crates.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Drivers, Tree, empty_folder, lane_folder, output_of};
use crate::artifacts::Artifacts;
use crate::shell;

const PACKAGE: &str = "released-programs";

/// The pages with whole programs, besides each library's README.
const PAGES: [&str; 2] = ["README.md", "docs/getting-started.md"];

/// The examples that are meant to be started by a launcher.
const LAUNCHED: [&str; 5] = ["alltoall", "halo", "hello", "ring", "tokio"];

/// What the programs use besides Tagwire. The versions come from the workspace's lock file.
const OTHER_DEPENDENCIES: &str = r#"
bytemuck = { version = "1", features = ["derive"] }
cudarc = { version = "0.19", default-features = false, features = ["std", "driver"] }
fastrand = "2"
io-uring = "0.7"
libc = "0.2"
rustix = { version = "1", features = ["event", "fs", "mm", "net", "param", "process"] }
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
"#;

pub(super) fn check(released: &Tree, current: &Tree, drivers: &Drivers) -> Result<String> {
    let project = new_project(released, current)?;
    let cargo = || {
        let mut cargo = shell::cargo();
        shell::unoptimised(&mut cargo, &lane_folder()).current_dir(&project);
        cargo
    };
    let built = Artifacts::build_with(cargo(), ["--quiet", "--examples"])
        .context("the release's examples do not build")?;

    let mut examples = 0;
    for (name, source) in released.libraries.iter().flat_map(|it| it.examples()) {
        let program = built.program(PACKAGE, name)?;
        let launched = LAUNCHED.contains(&name);
        let mut command = drivers.command(if launched { &current.tagwire } else { program });
        if launched {
            command.args(["run", "-n", "3"]).arg(program);
        } else if name == "io_uring" {
            command.arg(source).arg(project.join("copy"));
        }
        output_of(&command).with_context(|| format!("the release's example {name} fails"))?;
        examples += 1;
    }

    let mut test = cargo();
    test.args(["test", "--quiet", "--doc"]).env("TAGWIRE_IF_INCLUDE", "lo");
    let (said, _) = output_of(&test).context("the release's README programs fail")?;
    let passed =
        |line: &str| line.strip_prefix("test result: ok. ")?.split(' ').next()?.parse().ok();
    let programs: usize = said.lines().filter_map::<usize, _>(passed).sum();
    ensure!(examples > 0 && programs > 0, "found {examples} examples and {programs} programs");
    Ok(format!("the release's {examples} examples and {programs} README programs build and run"))
}

/// Writes a package whose examples are the release's, and whose documentation is its pages.
fn new_project(released: &Tree, current: &Tree) -> Result<PathBuf> {
    let mut manifest = format!(
        "package = {{ name = {PACKAGE:?}, version = \"0.0.0\", edition = \"2024\" }}\n\
         lib.path = \"pages.rs\"\n[workspace]\n[dependencies]{OTHER_DEPENDENCIES}"
    );
    let mut pages = Vec::from(PAGES.map(|page| released.root.join(page)));
    for library in &released.libraries {
        let name = &library.name;
        let today = current.libraries.iter().find(|it| it.name == *name);
        let path = today.with_context(|| format!("{name} has gone"))?.folder();
        let features = Vec::from_iter(library.features.keys());
        writeln!(manifest, "{name} = {{ path = {path:?}, features = {features:?} }}")?;
        pages.extend(library.readme.iter().map(|readme| library.folder().join(readme)));
    }
    for (name, path) in released.libraries.iter().flat_map(|it| it.examples()) {
        writeln!(manifest, "[[example]]\nname = {name:?}\npath = {path:?}")?;
    }
    let module =
        |(n, page): (usize, &Path)| format!("#[doc = include_str!({page:?})] mod page{n} {{}}\n");
    let pages: String = pages.iter().map(PathBuf::as_path).enumerate().map(module).collect();

    let project = empty_folder("programs")?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::write(project.join("pages.rs"), pages)?;
    fs::copy(shell::root().join("Cargo.lock"), project.join("Cargo.lock"))?;
    Ok(project)
}
