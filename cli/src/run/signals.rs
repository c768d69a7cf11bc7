//! Signals, read from a descriptor instead of handled.

use std::fs::File;
use std::io::{self, Read};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::ptr;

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
pub(super) struct Signals(File);

impl Signals {
    pub(super) fn take_over() -> io::Result<Self> {
        // Whoever ignores `SIGHUP`, as `nohup` does, wants the job to outlive the terminal.
        let wanted = |&signal: &Signal| signal != Signal::HUP || !is_ignored(signal);
        let read = ENDING.into_iter().chain(PASSED_ON).chain([Signal::CHILD]).filter(wanted);
        // Blocking `SIGTTOU` lets the supervisor write to the terminal from the background.
        let blocked = set_of(read.clone().chain([Signal::TTOU]));
        // SAFETY: the sets are initialized, no handler is installed, and the descriptor is new.
        unsafe {
            // If it was inherited as ignored, children would vanish without a status.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, ptr::null_mut());
            match libc::signalfd(-1, &set_of(read), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(File::from_raw_fd(fd))),
            }
        }
    }

    /// The next pending signal, without waiting.
    pub(super) fn next(&mut self) -> Option<Arrival> {
        type Info = libc::signalfd_siginfo;
        let mut info = [0; size_of::<Info>()];
        self.0.read_exact(&mut info).ok()?;
        let field = |offset: usize| Some(i32::from_ne_bytes(*info[offset..].first_chunk()?));
        let signal = Signal::from_named_raw(field(offset_of!(Info, ssi_signo))?)?;
        let from_kernel = field(offset_of!(Info, ssi_code))? == libc::SI_KERNEL;
        let typed = from_kernel && matches!(signal, Signal::INT | Signal::QUIT);
        Some(Arrival { signal, typed, sender: Pid::from_raw(field(offset_of!(Info, ssi_pid))?) })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Undoes the blocking in a new rank. It is safe to call between `fork` and `exec`.
pub(super) fn unblock_all() {
    // SAFETY: the set is initialized.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &set_of([]), ptr::null_mut()) };
}

fn set_of(signals: impl IntoIterator<Item = Signal>) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initializes the set, and every `Signal` is a valid number.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the current action, into a structure for which zeros are valid.
    unsafe {
        libc::sigaction(signal.as_raw(), ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
