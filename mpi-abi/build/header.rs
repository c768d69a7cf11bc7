//! `mpi.h`.

use crate::table::{Constant, Function, Section};

pub(crate) fn header(functions: &[Section<Function>], constants: &[Section<Constant>]) -> String {
    include_str!("../abi/mpi.h.in")
        .replace("@CONSTANTS@", &constants.iter().map(definitions).collect::<String>())
        .replace("@FUNCTIONS@", &functions.iter().map(prototypes).collect::<String>())
}

fn definitions(Section { heading, rows, .. }: &Section<Constant>) -> String {
    let line = |constant @ Constant { name, value }: &Constant| match *heading {
        _ if heading.starts_with("enum") => format!("    {name} = {value}"),
        _ if *heading == "macro" || constant.is_alias() => format!("#define {name} {value}"),
        _ => format!("#define {name} (({heading}){value})"),
    };
    let lines: Vec<_> = rows.iter().map(line).collect();
    match heading.strip_prefix("enum") {
        None => format!("\n{}\n", lines.join("\n")),
        Some("") => format!("\nenum {{\n{}\n}};\n", lines.join(",\n")),
        Some(name) => format!("\ntypedef {heading} {{\n{}\n}}{name};\n", lines.join(",\n")),
    }
}

fn prototypes(section: &Section<Function>) -> String {
    let (title, attribute) = match section.module() {
        Some(_) => (section.title, ""),
        None => ("Not supported", "TAGWIRE_UNSUPPORTED\n"),
    };
    let mut text = format!("\n/* {title} */\n");
    for prefix in ["", "P"] {
        for Function { returns, name, signature } in &section.rows {
            text += &format!("{attribute}{returns} {prefix}{name}({signature});\n");
        }
    }
    text
}
