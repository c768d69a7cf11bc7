//! The documented items of the libraries, read from the pages that rustdoc makes.
//!
//! The pages leave out hidden items, and show an item where users name it even if it has moved to
//! another crate. Their file names and anchors are what links rely on, so unlike rustdoc's JSON
//! they are the same from one stable toolchain to the next.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Names, Tree};
use crate::shell;

/// The anchors that stand for a member of an item. A trait's required methods are `tymethod`s.
const MEMBERS: [&str; 7] = [
    "associatedconstant",
    "associatedtype",
    "method",
    "reexport",
    "structfield",
    "tymethod",
    "variant",
];

/// Traits that rustdoc lists, but that a stable compiler lets nobody name.
const UNSTABLE: [&str; 3] = ["Freeze", "StructuralPartialEq", "UnsafeUnpin"];

/// The release implements these sealed traits for any `S` that has a private trait, which says
/// nothing that a program could rely on. Today's pages list each type instead.
const PRIVATE_BLANKETS: [&str; 3] = [
    "pml::Owned: impl Owned for S",
    "pml::Sink: impl Sink for S",
    "pml::Source: impl Source for S",
];

/// Every item and member by its path, and each trait that a type implements as `path: Trait`.
pub(super) fn items(tree: &Tree) -> Result<Names> {
    let mut doc = tree.cargo();
    doc.args(["doc", "--quiet", "--no-deps", "--lib", "--all-features"]);
    shell::run(doc.args(tree.libraries.iter().flat_map(|it| ["--package", &it.name])))?;
    let mut names = Names::new();
    for name in tree.libraries.iter().filter_map(|it| it.library_name()) {
        add_module(name, &tree.doc_folder().join(name), &mut names)?;
    }
    names.retain(|name| !PRIVATE_BLANKETS.contains(&name.as_str()));
    Ok(names)
}

fn add_module(module: &str, folder: &Path, names: &mut Names) -> Result<()> {
    for file in fs::read_dir(folder).with_context(|| format!("no pages for {module}"))? {
        let file = file?.path();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let path = match name.split('.').collect::<Vec<_>>()[..] {
            [inner] => {
                add_module(&format!("{module}::{inner}"), &file, names)?;
                continue;
            }
            ["index", "html"] => module.to_owned(),
            [_kind, item, "html"] => format!("{module}::{item}"),
            _ => continue,
        };
        names.extend(names_in(&path, &fs::read_to_string(&file)?));
    }
    Ok(())
}

/// The item at `path`, and what its `page` lists.
fn names_in(path: &str, page: &str) -> Names {
    // An item's private path gets a page too, which redirects to the public one.
    if page.contains(r#"http-equiv="refresh""#) {
        return Names::new();
    }
    let mut names = Names::from([path.to_owned()]);
    // Once the implementations of traits begin, the members shown are those traits'.
    let mut in_implementations = false;
    for (anchor, rest) in page.split(r#" id=""#).skip(1).filter_map(|it| it.split_once('"')) {
        if anchor == "blanket-implementations" {
            break;
        }
        if let Some((name, implementor)) =
            anchor.strip_prefix("impl-").and_then(|it| it.split_once("-for-"))
        {
            in_implementations = true;
            let heading = rest.split("</h3>").next().unwrap_or_default();
            let is_negative = heading.contains(" !");
            if !is_negative && !UNSTABLE.contains(&name) {
                // The type's parameters, after an encoded `<`, may be renamed freely.
                let implementor = implementor.split("%3C").next().unwrap_or_default();
                names.insert(format!("{path}: impl {name} for {implementor}"));
            }
        } else if let Some((kind, member)) = anchor.split_once('.')
            && MEMBERS.contains(&kind)
            && !in_implementations
        {
            // Rustdoc numbers an anchor that it has used before, as in `new-1`.
            let member = member.split('-').next().unwrap_or_default();
            names.insert(format!("{path}::{member}"));
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_gives_its_own_members_and_the_traits_that_it_does_implement() {
        let page = r#"<a id="variant.On"><a id="impl-Mode"><a id="method.new-1">
            <a id="impl-Clone-for-Mode%3CT%3E"><h3>impl Clone</h3><a id="method.clone">
            <a id="impl-Freeze-for-Mode%3CT%3E"><h3>impl Freeze</h3>
            <a id="impl-Sync-for-Mode%3CT%3E"><h3>impl&lt;T&gt; !<a>Sync</a></h3>
            <a id="blanket-implementations"><a id="impl-Any-for-T"><h3>impl Any</h3>"#;
        let expected = ["", ": impl Clone for Mode", "::On", "::new"];
        assert_eq!(names_in("a::Mode", page), expected.map(|it| format!("a::Mode{it}")).into());
    }
}
