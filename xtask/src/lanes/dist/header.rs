//! The header's warnings about unsupported functions, and the list that `tagwire` makes of them.

use anyhow::{Result, ensure};

use super::{Lane, sources};

pub(super) fn check(lane: &Lane<'_>) -> Result<()> {
    for (wrapper, language) in [("mpicc", "-xc -std=c99"), ("mpicxx", "-xc++ -std=c++11")] {
        let compile = |flags: &str| {
            let mut compiler = lane.program(wrapper);
            compiler.args(["-Wall", "-Wextra", "-pedantic", "-o", "lacking"]);
            compiler.args(language.split(' ').chain(flags.split(' ')));
            lane.read(compiler.arg(sources().join("unsupported.c")))
        };
        compile("-Werror")?;
        compile("-Werror -DCALL -DTAGWIRE_NO_UNSUPPORTED_WARNINGS")?;
        let text = compile("-DCALL")?;
        let warnings: Vec<_> = text.lines().filter(|it| it.contains("Tagwire does not")).collect();
        let names = |name| warnings.iter().any(|line| line.contains(name));
        ensure!(
            warnings.len() == 2 && names("MPI_File_sync") && names("PMPI_File_delete"),
            "{wrapper} should warn of the two calls alone:\n{text}"
        );
    }
    println!("ok: mpi.h warns of calls to unsupported functions, and not of mere mentions");

    let listed = lane.outcome(lane.program("tagwire").args(["unsupported", "lacking"]))?;
    let expected = ["MPI_File_sync", "MPI_Session_finalize", "PMPI_File_delete"];
    let expected = expected.map(|name| format!("lacking: {name}\n")).concat();
    ensure!(listed.status == Some(1) && listed.text == expected, "got {listed:?}");
    println!("ok: `tagwire unsupported` lists what that program imports");
    Ok(())
}
