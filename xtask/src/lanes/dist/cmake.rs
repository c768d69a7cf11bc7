//! CMake's FindMPI, with other MPIs for it to choose wrongly.

use std::env;
use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Lane, ring, sources};

pub(super) fn check(lane: &Lane<'_>) -> Result<()> {
    let dist = &lane.dist.0;
    let usual_path = env::var_os("PATH").unwrap_or_default();
    for way in ["PATH", "MPI_HOME", "MPI_ROOT"] {
        let ours = (way == "PATH").then(|| dist.join("bin"));
        let others = lane.peers.iter().map(|peer| peer.prefix.join("bin"));
        let path = ours.into_iter().chain(others).chain(env::split_paths(&usual_path));
        let build = lane.scratch.join(way);

        let mut configure = Command::new("cmake");
        configure.env("PATH", env::join_paths(path)?).env_remove("MPI_HOME");
        configure.envs((way != "PATH").then_some((way, dist)));
        configure.envs((way == "MPI_ROOT").then_some(("CMAKE_PREFIX_PATH", &lane.peers[0].prefix)));
        configure.arg(format!("-DRING={}", ring().display()));
        lane.read(configure.arg("-S").arg(sources()).arg("-B").arg(&build))?;
        let cache = fs::read_to_string(build.join("CMakeCache.txt"))?;
        for (variable, program) in [
            ("MPIEXEC_EXECUTABLE", "mpiexec"),
            ("MPI_C_COMPILER", "mpicc"),
            ("MPI_CXX_COMPILER", "mpicxx"),
        ] {
            let start = format!("{variable}:FILEPATH=");
            let found = cache.lines().find_map(|line| line.strip_prefix(&start));
            let is_ours = found == dist.join("bin").join(program).to_str();
            ensure!(is_ours, "from {way}, CMake set {variable} to {found:?}");
        }

        lane.read(Command::new("cmake").arg("--build").arg(&build))?;
        let mut ctest = Command::new("ctest");
        let text = lane.read(ctest.args(["--output-on-failure", "--test-dir"]).arg(&build))?;
        ensure!(text.contains(" 0 tests failed out of 2"), "ctest printed:\n{text}");
        println!("ok: CMake finds Tagwire from {way} beside Open MPI and MPICH, and ctest passes");
    }
    Ok(())
}
