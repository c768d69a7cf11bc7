//! Signals, read from a descriptor instead of handled.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Pid, Signal};

/// Signals that are passed on to the ranks and end the job.
const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
/// Signals that are only passed on.
const PASSED_ON: [Signal; 2] = [Signal::USR1, Signal::USR2];

pub(super) fn ends_the_job(signal: Signal) -> bool {
    ENDING.contains(&signal)
}

/// The exit status by which shells report a death from this signal.
pub(super) fn status(signal: i32) -> u8 {
    128 | signal as u8
}

/// Such as "signal 9 (Killed)".
pub(super) fn describe(signal: i32) -> String {
    // SAFETY: any number yields a string, which is copied before this thread can ask for another.
    let name = unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) };
    format!("signal {signal} ({})", name.to_string_lossy())
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) signal: Signal,
    /// It came from the keyboard, so the whole foreground process group has it already.
    pub(super) typed: bool,
    /// For `SIGCHLD`, the first child to change state since the last one was read.
    pub(super) sender: Option<Pid>,
}

/// `SIGCHLD` and the signals meant for the job. They stay blocked from here on.
#[derive(Debug)]
pub(super) struct Signals(SignalFd);

impl Signals {
    pub(super) fn take_over() -> io::Result<Self> {
        // Whoever ignores `SIGHUP`, as `nohup` does, wants the job to outlive the terminal.
        let wanted = |&signal: &Signal| signal != Signal::HUP || !is_ignored(signal);
        let read = ENDING.into_iter().chain(PASSED_ON).chain([Signal::CHILD]).filter(wanted);
        // Blocking `SIGTTOU` lets the supervisor write to the terminal from the background.
        let blocked = set_of(read.clone().chain([Signal::TTOU]));
        // If it was inherited as ignored, children would vanish without a status.
        // SAFETY: this installs no handler.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        blocked.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self(SignalFd::with_flags(&set_of(read), flags)?))
    }

    /// The next pending signal, without waiting.
    pub(super) fn next(&mut self) -> Option<Arrival> {
        let info = self.0.read_signal().ok()??;
        let signal = Signal::from_named_raw(info.ssi_signo as i32)?;
        let from_kernel = info.ssi_code == libc::SI_KERNEL;
        let typed = from_kernel && matches!(signal, Signal::INT | Signal::QUIT);
        Some(Arrival { signal, typed, sender: Pid::from_raw(info.ssi_pid as i32) })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Undoes the blocking in a new rank. It is safe to call between `fork` and `exec`.
pub(super) fn unblock_all() {
    // This fails only for an argument that is not valid.
    let _ = SigSet::empty().thread_set_mask();
}

fn set_of(signals: impl IntoIterator<Item = Signal>) -> SigSet {
    let for_nix = |signal: Signal| nix::sys::signal::Signal::try_from(signal.as_raw());
    signals.into_iter().map(|signal| for_nix(signal).expect("a standard signal")).collect()
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the current action, into a structure for which zeros are valid.
    unsafe {
        libc::sigaction(signal.as_raw(), ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
