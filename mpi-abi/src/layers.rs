//! Checks that imports follow the layers that `lib.rs` lists.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// The source of the module at `path`, with that of its children.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files.map(|file| source(&file.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// The top-level modules that `source` names in `crate::a` or `crate::{a, b}`.
fn imports(source: &str) -> Vec<&str> {
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split_once('}').unwrap().0.split(',').collect(),
        None => vec![rest],
    });
    paths
        .filter_map(|path| path.trim().split(|c: char| !c.is_alphabetic() && c != '_').next())
        .collect()
}

#[test]
fn a_module_imports_only_from_earlier_layers() {
    let mut layers = BTreeMap::new();
    for (layer, text) in include_str!("lib.rs").split("\n\n").enumerate() {
        let modules = text.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
        layers.extend(modules.map(|module| (module, layer)));
    }
    assert_eq!(imports("use crate::{a, b::C}; crate::d_e::f()"), ["a", "b", "d_e"]);
    for (&module, layer) in layers.iter().filter(|(module, _)| **module != "layers") {
        let source = source(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module));
        for import in imports(&source).into_iter().filter(|&import| import != module) {
            assert!(
                layers[import] < *layer,
                "`{module}` imports `{import}`, which is not below it"
            );
        }
    }
}
