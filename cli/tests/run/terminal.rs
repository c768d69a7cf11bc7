//! A job in the foreground of a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;

use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::support::script;

#[test]
fn ranks_use_the_terminal_directly_and_control_c_ends_them() {
    let _watchdog = testkit::watchdog();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();

    // A shell could lose a signal just before its `exec`, so `tail` speaks for the rank. It may
    // print the file more than once, hence an argument that differs between the ranks.
    let text = r#"[ -t 1 ] && [ -t 2 ] || exit 1
        [ $PMI_RANK = 0 ] && read -r word && echo "read $word"
        exec tail --lines=1$PMI_RANK -f /proc/self/cmdline"#;
    let mut command = script("-n 2", text);
    command.stdin(terminal()).stdout(terminal()).stderr(terminal());
    let controlling = terminal();
    let log_in = move || {
        setsid()?;
        // SAFETY: the test may have been started with the signal ignored; this installs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(ioctl_tiocsctty(&controlling)?)
    };
    // SAFETY: `log_in` makes system calls only.
    let mut job = unsafe { command.pre_exec(log_in) }.spawn().unwrap();

    keyboard.write_all(b"hello\n").unwrap();
    let mut screen = String::new();
    while !screen.contains("--lines=10") || !screen.contains("--lines=11") {
        let mut text = [0; 256];
        let len = keyboard.read(&mut text).unwrap();
        screen += str::from_utf8(&text[..len]).unwrap();
    }
    assert!(screen.contains("read hello"), "{screen}");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(130));
}
