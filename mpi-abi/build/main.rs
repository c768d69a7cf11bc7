//! Turns the tables in `abi/` into the library's exports and constants, `mpi.h`, and the manual's
//! list of supported functions.

mod header;
mod rust;
mod table;

use std::path::PathBuf;
use std::{env, fs, io};

use table::{Constant, Function, Section};

fn main() -> io::Result<()> {
    let functions = Section::parse(include_str!("../abi/functions.txt"), Function::parse);
    let constants = Section::parse(include_str!("../abi/constants.txt"), Constant::parse);

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out.join("exports.rs"), rust::exports(&functions))?;
    fs::write(out.join("constants.rs"), rust::constants(&constants))?;
    fs::write(out.join("mpi.h"), header::header(&functions, &constants))?;
    fs::write(out.join("supported.md"), supported(&functions))?;
    let pkg_config = include_str!("../abi/tagwire.pc.in");
    fs::write(out.join("tagwire.pc"), pkg_config.replace("@VERSION@", env!("CARGO_PKG_VERSION")))?;

    println!("cargo::rerun-if-changed=abi");
    // Transports run threads, whose code must outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libmpi_abi.so.1,-z,nodelete");
    Ok(())
}

fn supported(sections: &[Section<Function>]) -> String {
    let mut text = String::from("| Group | Functions, without `MPI_` |\n|---|---|\n");
    for section in sections.iter().filter(|section| section.module().is_some()) {
        let is_listed =
            |it: &&Function| section.collective(it).is_none_or(|name| name == it.short_name());
        let names = Vec::from_iter(
            section.rows.iter().filter(is_listed).map(|it| &it.name["MPI_".len()..]),
        );
        text +=
            &format!("| {} | {} |\n", section.title, with_large_forms_marked(&names).join(", "));
    }
    text
}

/// `Send` and `Send_c` become `Send(_c)`.
fn with_large_forms_marked(names: &[&str]) -> Vec<String> {
    let marked = |name: &&str| {
        let has_large_form = names.contains(&&*format!("{name}_c"));
        format!("{name}{}", if has_large_form { "(_c)" } else { "" })
    };
    names.iter().filter(|name| !name.ends_with("_c")).map(marked).collect()
}
