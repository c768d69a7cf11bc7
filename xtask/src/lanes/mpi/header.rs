//! Holds the generated `mpi.h` against MPICH's, with the C compiler as the judge.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Lane, STRICT};
use crate::shell;

/// MPICH's own macros, which are no part of the ABI.
const NOT_STANDARD: [&str; 4] = ["MPI_ABI", "MPI_ABI_Aint", "MPI_ABI_Count", "MPI_ABI_Offset"];

const PRELUDE: &str = r"#include <mpi.h>
#define SAME(name, value) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), __typeof__(value)), #name); \
    _Static_assert((intptr_t)(name) == (intptr_t)(value), #name);
";

pub(super) fn check(lane: &Lane<'_>) -> Result<()> {
    let source = lane.scratch.join("header.c");
    fs::write(&source, "#include <mpi.h>\n")?;
    let names = |mut compiler: Command| {
        let text = shell::read(compiler.args(["-E", "-dD", "-P"]).arg(&source))?;
        let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
        let is_name = |word: &&str| word.trim_start_matches('P').starts_with("MPI_");
        let names = words.filter(is_name).filter(|word| !NOT_STANDARD.contains(word));
        anyhow::Ok(names.map(String::from).collect::<BTreeSet<_>>())
    };
    let (ours, theirs) = (names(lane.dist.compiler())?, names(lane.mpich.compiler())?);
    let odd: Vec<_> = ours.symmetric_difference(&theirs).collect();
    ensure!(odd.is_empty(), "only one of the headers has {odd:?}");

    // Our declarations again, after MPICH's: any difference is a conflict or a failed assertion.
    let (mut text, mut functions, mut constants) = (String::from(PRELUDE), Vec::new(), 0);
    for line in fs::read_to_string(lane.dist.0.join("include/mpi.h"))?.lines() {
        let defined = line.strip_prefix("#define ").and_then(|rest| rest.split_once(' '));
        if let Some((name, value)) = defined.or(line.trim_matches([' ', ',']).split_once(" = ")) {
            text += &format!("SAME({name}, {value})\n");
            constants += 1;
        } else if line.ends_with(';') && line.starts_with(char::is_alphabetic) {
            text += &format!("{line}\n");
            let name = line.split([' ', '(']).nth(1).filter(|_| !line.starts_with("typedef"));
            functions.extend(name.map(|name| format!("(void (*)(void)){name}")));
        }
    }
    // A table of addresses is bound when the program loads, so every function has to be there.
    text += &format!("void (*all[])(void) = {{{}}};\n", functions.join(",\n"));
    fs::write(&source, text + "int main(void) { return 0; }\n")?;
    let binary = lane.scratch.join("header");
    shell::run(lane.mpich.compiler().args(STRICT).arg(&source).arg("-o").arg(&binary))?;
    shell::run(&mut lane.on_tagwire(1, "sm", &binary))?;

    lane.compile(lane.mpich.compiler(), "layout")?;
    lane.compile(lane.dist.compiler(), "layout")?;
    println!("ok: {constants} constants and {} functions as in MPICH's header", functions.len());
    Ok(())
}
