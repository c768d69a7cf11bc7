//! The compiler wrappers' answers, and programs that are built from them and then launched.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Lane, ring};

pub(super) fn check(lane: &Lane<'_>) -> Result<()> {
    answers(lane)?;
    println!("ok: the wrappers answer Open MPI's and MPICH's questions");
    for build in [
        r#"mpicc -o ring "$RING" -L"$OTHER/lib" -lmpi"#,
        r#"mpicc -c -o ring.o "$RING" -lmpi && mpicxx -o ring ring.o -L "$OTHER/lib" -l mpi -l m"#,
        r#"cc -o ring -I"$DIST/include" "$RING" -L"$DIST/lib" -Wl,-rpath,"$DIST/lib" -lmpi"#,
        r#"eval "cc $(mpicc --showme:compile) -o ring \"\$RING\" $(mpicc --showme:link)""#,
        r#"MPI_CC=mpicc mpicc -o ring "$RING" && MPI_CC=false mpicc -cc=cc -o ring "$RING""#,
        r#"eval "$(mpic++ -link_info -o ring -x c++ "$RING")""#,
    ] {
        let script = format!(
            r#"PATH=$DIST/bin:$PATH && {build} && mpirun -np 1 ring : -np 2 ./ring &&
            mpiexec -n 2 ./ring"#
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).env("DIST", &lane.dist.0).env("RING", ring());
        let text = lane.read(shell.env("OTHER", &lane.peers[0].prefix))?;
        let hops = text.lines().map(|line| line.strip_prefix("Tagwire")?.rsplit(": ").next());
        ensure!(hops.eq([Some("3 hops"), Some("2 hops")]), "after `{build}`, got:\n{text}");
        fs::remove_file(lane.scratch.join("ring"))?;
    }
    println!("ok: a Makefile's own -lmpi and the wrappers' flags link, and mpirun and mpiexec run");
    Ok(())
}

fn answers(lane: &Lane<'_>) -> Result<()> {
    let folder = |name: &str| format!("\"{}\"", lane.dist.0.join(name).display());
    let (include, lib) = (folder("include"), folder("lib"));
    let link = format!("-L{lib} -Wl,--enable-new-dtags -Xlinker -rpath -Xlinker {lib} -lmpi_abi");
    let (compiling, linking) = (format!("cc -I{include}"), format!("cc -I{include} {link}"));
    for (questions, answer) in [
        ("show showme link_info link-info", linking),
        ("compile_info compile-info", compiling),
        ("showme:compile", format!("-I{include}")),
        ("showme:link", link),
        ("showme:incdirs", include),
        ("showme:libdirs", lib),
        ("showme:libs", "mpi_abi".to_owned()),
        ("showme:command", "cc".to_owned()),
    ] {
        for flag in questions.split(' ').flat_map(|it| [format!("-{it}"), format!("--{it}")]) {
            let text = lane.read(lane.program("mpicc").arg(&flag))?;
            ensure!(text.trim_end() == answer, "mpicc {flag} printed {text:?}, not {answer:?}");
        }
    }
    let version = lane.read(lane.program("tagwire").arg("--version"))?;
    for name in ["mpicxx", "mpic++", "mpiCC"] {
        let compiler = lane.read(lane.program(name).arg("--showme:command"))?;
        ensure!(compiler == "c++\n", "{name} runs {compiler:?}");
        let text = lane.read(lane.program(name).arg("--showme:version"))?;
        ensure!(text == version.replace("tagwire", &format!("{name}: Tagwire")), "got {text:?}");
    }
    let unknown = lane.outcome(lane.program("mpicc").arg("--showme:nothing"))?;
    ensure!(unknown.status == Some(1) && unknown.text.contains("libdirs"), "got {unknown:?}");
    Ok(())
}
