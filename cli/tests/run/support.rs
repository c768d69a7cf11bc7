//! Starting jobs and reading their results.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use testkit::{Watchdog, watchdog};

pub(crate) const TAGWIRE: &str = env!("CARGO_BIN_EXE_tagwire");

/// `tagwire run OPTIONS`. Unless the options say otherwise, its grace period outlasts the
/// watchdog, so that no test passes by waiting it out.
pub(crate) fn tagwire_run(options: &str) -> Command {
    let mut command = Command::new(TAGWIRE);
    command.arg("run").args(options.split_whitespace()).stdin(Stdio::null());
    if !options.contains("--grace") {
        command.arg("--grace=1000");
    }
    command
}

/// A job whose ranks run a shell script.
pub(crate) fn script(options: &str, script: &str) -> Command {
    let mut command = tagwire_run(options);
    command.args(["sh", "-c", script]);
    command
}

/// A shell script of the user's, in which `tagwire` is ours.
pub(crate) fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("tagwire() {{ \"$0\" \"$@\"; }}; {script}");
    command.args(["-c", &script, TAGWIRE]).stdin(Stdio::null());
    command
}

/// Runs the calling test again as the ranks of `launch`, a shell command, where it runs `rank`.
pub(crate) fn as_ranks(launch: &str, rank: impl FnOnce()) -> Finished {
    if std::env::var_os("IS_RANK").is_some() {
        rank();
        std::process::exit(0);
    }
    let mut launch = shell(&format!(r#"{launch} "$@" --exact --nocapture"#));
    launch.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    finish(launch.env("IS_RANK", "1"))
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn expect(self, status: i32, in_stderr: &str) -> Self {
        assert!(self.status == Some(status) && self.stderr.contains(in_stderr), "{self:#?}");
        self
    }

    pub(crate) fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

pub(crate) fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub(crate) struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
    _watchdog: Watchdog,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout, _watchdog: watchdog() }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn lines(&mut self, count: usize) -> Vec<String> {
        let lines: Vec<_> = (&mut self.stdout).lines().take(count).map(Result::unwrap).collect();
        assert_eq!(lines.len(), count, "the output ended early: {lines:?}");
        lines
    }

    /// Waits for exactly this output, which need not end a line.
    pub(crate) fn expect_text(&mut self, expected: &str) {
        let mut text = vec![0; expected.len()];
        self.stdout.read_exact(&mut text).unwrap();
        assert_eq!(String::from_utf8_lossy(&text), expected);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Waits for the exit without reading any more output.
    pub(crate) fn wait(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    pub(crate) fn finish(self) -> Finished {
        let Self { child, stdout: mut pipe, _watchdog } = self;
        let rest = std::thread::spawn(|| child.wait_with_output().unwrap());
        let mut stdout = String::new();
        pipe.read_to_string(&mut stdout).unwrap();
        let rest = rest.join().unwrap();
        Finished { status: rest.status.code(), stdout, stderr: rest.stderr.try_into().unwrap() }
    }
}
