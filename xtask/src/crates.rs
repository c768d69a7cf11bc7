//! The crates that the workspace publishes, as Cargo describes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::shell;

#[derive(Deserialize, Default)]
pub(crate) struct Crate {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) description: Option<String>,
    pub(crate) license: Option<String>,
    pub(crate) rust_version: Option<String>,
    pub(crate) readme: Option<PathBuf>,
    pub(crate) keywords: Vec<String>,
    pub(crate) categories: Vec<String>,
    pub(crate) features: BTreeMap<String, IgnoredAny>,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
    targets: Vec<Target>,
    /// The registries that it may go to, if not any.
    publish: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// `*` where the manifest names no version. Packaging drops such a dev-dependency.
    req: String,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
    src_path: PathBuf,
}

impl Crate {
    /// Whether Rust code can depend on it.
    pub(crate) fn is_library(&self) -> bool {
        self.library_name().is_some()
    }

    /// The name by which Rust code uses it.
    pub(crate) fn library_name(&self) -> Option<&str> {
        self.targets.iter().find(|target| target.kind == ["lib"]).map(|it| it.name.as_str())
    }

    /// The name and main file of each example.
    pub(crate) fn examples(&self) -> impl Iterator<Item = (&str, &Path)> {
        let examples = self.targets.iter().filter(|target| target.kind == ["example"]);
        examples.map(|it| (it.name.as_str(), it.src_path.as_path()))
    }

    pub(crate) fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest is in a folder")
    }

    fn needs(&self, other: &Self) -> bool {
        self.dependencies.iter().any(|it| it.name == other.name && it.req != "*")
    }
}

/// Every published crate, each after those that it needs.
pub(crate) fn published() -> Result<Vec<Crate>> {
    published_by(shell::cargo())
}

/// The same, for the workspace that `cargo` is set to run in.
pub(crate) fn published_by(mut cargo: Command) -> Result<Vec<Crate>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Crate>,
    }
    let json = shell::read(cargo.args(["metadata", "--no-deps", "--format-version=1"]))?;
    let Metadata { mut packages } = serde_json::from_str(&json)?;
    packages.retain(|it| it.publish.as_ref().is_none_or(|registries| !registries.is_empty()));
    in_order(packages)
}

fn in_order(mut rest: Vec<Crate>) -> Result<Vec<Crate>> {
    let mut ordered = Vec::new();
    while !rest.is_empty() {
        let ready = rest.iter().position(|it| !rest.iter().any(|other| it.needs(other)));
        let ready = ready.with_context(|| {
            format!("there is a cycle among {:?}", Vec::from_iter(rest.iter().map(|it| &it.name)))
        })?;
        ordered.push(rest.remove(ready));
    }
    Ok(ordered)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Orders crates given as a name, one dependency and the version required of it.
    fn order(crates: &[(&str, &str, &str)]) -> Result<Vec<String>> {
        let crates = crates.iter().map(|&(name, needed, req)| Crate {
            name: name.into(),
            dependencies: vec![Dependency { name: needed.into(), req: req.into() }],
            ..Crate::default()
        });
        Ok(in_order(crates.collect())?.into_iter().map(|it| it.name).collect())
    }

    #[test]
    fn a_crate_follows_those_of_which_it_needs_a_version() {
        let crates = [("top", "middle", "^1"), ("middle", "base", "^1"), ("base", "base", "*")];
        assert_eq!(order(&crates).unwrap(), ["base", "middle", "top"]);
    }

    #[test]
    fn a_cycle_is_an_error() {
        let error = order(&[("a", "b", "^1"), ("b", "a", "^1"), ("c", "libc", "^1")]).unwrap_err();
        assert_eq!(error.to_string(), r#"there is a cycle among ["a", "b"]"#);
    }
}
