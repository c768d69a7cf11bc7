//! The two requests that a signal handler may make, written without allocating.

use std::io::{Cursor, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::MAX_VALUE;
use super::socket::Socket;
use crate::manager::Notices;

/// The longest that a manager that does not answer can hold up a rank's end.
const MAX_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Pmi1Notices {
    pub(super) socket: Arc<Socket>,
    /// Whether the manager has offered `cmd=leaving`, which is an extension of `tagwire run`'s.
    pub(super) takes_leaving: bool,
}

impl Notices for Pmi1Notices {
    fn abort(&self, status: i32, message: &str) -> bool {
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
