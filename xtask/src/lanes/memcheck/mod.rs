//! Programs under the tools that replace `malloc`: memory debuggers, and eager allocators.

mod stack;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::shell;

/// A test target that must run clean under every tool.
struct Program {
    package: &'static str,
    test: &'static str,
    /// The argument that makes it use freed memory, which a debugger must then report.
    planted_fault: Option<&'static str>,
}

const PROGRAMS: &[Program] = &[Program {
    package: "tagwire-regcache",
    test: "churn",
    planted_fault: Some("use-after-free"),
}];

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The tools to run under [default: all]
    tools: Vec<Tool>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Tool {
    Valgrind,
    Asan,
    Jemalloc,
    Mimalloc,
}

impl Options {
    pub(crate) fn run(self) -> Result<()> {
        let tools = if self.tools.is_empty() { Tool::value_variants() } else { &self.tools };
        for tool in tools {
            for program in PROGRAMS {
                println!("== {} {} under {tool:?}", program.package, program.test);
                tool.check(program)?;
            }
            if matches!(tool, Tool::Valgrind) {
                stack::check()?;
            }
        }
        println!("memcheck: {} tools passed, 0 failed", tools.len());
        Ok(())
    }
}

impl Tool {
    fn check(self, program: &Program) -> Result<()> {
        shell::run(&mut self.command(program)?)?;
        if let (Some(fault), Some(report)) = (program.planted_fault, self.use_after_free_report()) {
            let output = self.command(program)?.args(["--", fault]).output()?;
            let said = String::from_utf8_lossy(&output.stderr);
            let caught = !output.status.success() && said.contains(report);
            ensure!(caught, "{self:?} missed the planted use-after-free:\n{said}");
            println!("the planted use-after-free was reported");
        }
        Ok(())
    }

    /// Words from what this tool says about a use of freed memory, if it looks for that.
    fn use_after_free_report(self) -> Option<&'static str> {
        match self {
            Self::Valgrind => Some(" free'd"),
            Self::Asan => Some("heap-use-after-free"),
            Self::Jemalloc | Self::Mimalloc => None,
        }
    }

    /// The cargo command that builds `program` and runs it under this tool.
    fn command(self, program: &Program) -> Result<Command> {
        let mut cargo = shell::cargo();
        cargo.args(["test", "--quiet", "--package", program.package, "--test", program.test]);
        let runner = match self {
            Self::Valgrind => {
                shell::require(&[("valgrind", "valgrind")])?;
                "valgrind --error-exitcode=1".to_owned()
            }
            Self::Asan => {
                // Naming the target keeps the sanitizer out of build scripts and macros.
                let host = shell::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
                cargo.args(["--target", host.trim(), "--target-dir"]);
                cargo.arg(shell::target_dir().join("asan"));
                cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
                return Ok(cargo);
            }
            Self::Jemalloc => {
                cargo.env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
                preloading("libjemalloc.so.2", "libjemalloc2")?
            }
            Self::Mimalloc => {
                // The name of the delay has changed between versions.
                let delays =
                    ["PURGE", "DECOMMIT", "RESET"].map(|name| format!("MIMALLOC_{name}_DELAY"));
                cargo.envs(delays.map(|delay| (delay, "0"))).env("MIMALLOC_PAGE_RESET", "1");
                preloading("libmimalloc.so.2", "libmimalloc2.0")?
            }
        };
        cargo.args(["--config", &format!("target.'cfg(all())'.runner = {runner:?}")]);
        Ok(cargo)
    }
}

/// A runner that preloads `library`. The loader would only warn if it were missing.
fn preloading(library: &str, package: &str) -> Result<String> {
    let path = shell::read(Command::new("cc").arg(format!("-print-file-name={library}")))?;
    let path = Some(PathBuf::from(path.trim())).filter(|path| path.is_absolute());
    let path =
        path.with_context(|| format!("missing {library}; on Debian: apt-get install {package}"))?;
    Ok(format!("env LD_PRELOAD={}", path.display()))
}
