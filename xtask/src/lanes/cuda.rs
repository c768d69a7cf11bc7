//! A program with its own dependency on cudarc, whose features must not clash with ours.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::shell;

/// The consumer's features: each picks a CUDA version and a way to reach the driver.
const CHOICES: [&str; 2] = ["newer", "older-and-linked"];

pub(crate) fn run() -> Result<()> {
    let (consumer, out) =
        (shell::root().join("cuda-ipc/consumer"), shell::target_dir().join("consumer"));
    let toolkit = out.join("toolkit");
    // The consumer's build makes the simulator before it links or runs anything.
    let (libraries, simulator) = (toolkit.join("lib"), out.join("debug/deps/libcuda_sim.so"));
    fs::create_dir_all(&libraries)?;
    for name in ["libcuda.so", "libcuda.so.1"] {
        let _ = fs::remove_file(libraries.join(name));
        std::os::unix::fs::symlink(&simulator, libraries.join(name))?;
    }
    // So that it builds with the same versions of everything as the workspace.
    fs::copy(shell::root().join("Cargo.lock"), consumer.join("Cargo.lock"))?;

    for choice in CHOICES {
        println!("== a consumer with cudarc {choice}");
        let mut build = shell::cargo();
        build.current_dir(&consumer).env("CUDA_HOME", &toolkit).env_remove("CUDARC_CUDA_VERSION");
        shell::run(
            build.args(["build", "--quiet", "--features", choice, "--target-dir"]).arg(&out),
        )?;
        shell::run(Command::new(out.join("debug/consumer")).env("LD_LIBRARY_PATH", &libraries))?;
    }
    println!("cuda: {} passed, 0 failed", CHOICES.len());
    Ok(())
}
