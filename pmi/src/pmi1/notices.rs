//! The two requests that a signal handler may make, written without allocating.

use std::io::{Cursor, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;
use rustix::stdio::{stderr, stdout};

use super::MAX_VALUE;
use super::socket::Socket;
use crate::manager::Notices;

/// The longest that a manager that does not answer can hold up a rank's end.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The longest that output which nobody reads can hold up an abort.
const MAX_OUTPUT_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Pmi1Notices {
    pub(super) socket: Arc<Socket>,
    /// Whether the manager has offered `cmd=leaving`, which is an extension of `tagwire run`'s.
    pub(super) takes_leaving: bool,
}

impl Notices for Pmi1Notices {
    fn abort(&self, status: i32, message: &str) -> bool {
        // Hydra ends the job as soon as it sees the request, and drops the output that it has yet to
        // read, which usually says why. `tagwire run` reads it all.
        if !self.takes_leaving {
            let deadline = Instant::now() + MAX_OUTPUT_WAIT;
            [stderr(), stdout()].into_iter().for_each(|output| wait_until_read(output, deadline));
        }
        // The last escape and the line's end fit behind the limit, so no write can fail.
        let mut line = Cursor::new([0; MAX_VALUE + 4]);
        let label = if message.is_empty() { "" } else { " message=" };
        let _ = write!(line, "cmd=abort exitcode={status}{label}");
        for byte in message.bytes() {
            let _ = if line.position() > MAX_VALUE as u64 {
                break;
            } else if byte.is_ascii_graphic() && !b"%=\\".contains(&byte) {
                line.write_all(&[byte])
            } else {
                write!(line, "%{byte:02x}")
            };
        }
        let _ = line.write_all(b"\n");
        let line = &line.get_ref()[..line.position() as usize];
        self.socket.send(line, Instant::now().checked_add(MAX_WAIT)).is_ok()
    }

    fn leaving(&self, panicking: bool) {
        // While another request awaits its reply, the two replies could not be told apart.
        let Some(_request) = self.socket.try_lock_request().filter(|_| self.takes_leaving) else {
            return;
        };
        let line = if panicking { "cmd=leaving panic=1\n" } else { "cmd=leaving\n" };
        let deadline = Instant::now().checked_add(MAX_WAIT);
        if self.socket.send(line.as_bytes(), deadline).is_ok() {
            // The reply means that the manager has noted who left before this rank.
            let mut reply = [0; 64];
            while let Ok(len @ 1..) = self.socket.receive(&mut reply, deadline)
                && reply[len - 1] != b'\n'
            {}
        }
    }
}

/// If `output` is a pipe, waits until its reader has emptied it or the deadline has passed.
fn wait_until_read(output: BorrowedFd<'_>, deadline: Instant) {
    let is_pipe = fstat(output).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo());
    while is_pipe && ioctl_fionread(output).is_ok_and(|len| len > 0) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn output_is_waited_for_until_it_is_read_or_the_deadline_passes() {
        let _watchdog = testkit::watchdog();
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(b"why").unwrap();
        let soon = Instant::now() + Duration::from_millis(5);
        wait_until_read(writer.as_fd(), soon);
        assert!(Instant::now() >= soon);

        std::thread::scope(|scope| {
            scope.spawn(|| reader.read_exact(&mut [0; 3]).unwrap());
            wait_until_read(writer.as_fd(), soon + Duration::from_secs(3600));
            assert_eq!(ioctl_fionread(&writer), Ok(0));
        });
    }
}
